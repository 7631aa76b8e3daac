"""DataLens's Table 1 by our scorer and by its authors', and what each departure from their code is worth."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from fedwitness.data import Dataset
from fedwitness.privacy.synthesis import DataLensRecipe
from fedwitness.privacy.synthesis.datalens.teachers import Teachers
from fedwitness.privacy.synthesis.datalens.training import teach
from fedwitness.privacy.synthesis.shards import deal
from fedwitness.privacy.synthesis.sheet import contact_sheet
from fedwitness.tensors import pick_device
from fedwitness_benchmarks import synthetic
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.published_datalens import scorer, settings
from fedwitness_benchmarks.published_datalens.training import (
    SampledReleases,
    balanced_shards,
    train_published,
)

# Wang et al., DataLens (CCS 2021), Table 1, at delta 1e-5.
PUBLISHED = {
    ("mnist", 1.0): 0.7123,
    ("mnist", 10.0): 0.8066,
    ("fashion-mnist", 1.0): 0.6478,
    ("fashion-mnist", 10.0): 0.7061,
}
IMAGES = {"smoke": 100, "standard": 20_000, "full": 100_000}  # the last is the authors'
# The teachers of the table of departures: with the authors' networks, and with ours. None is all of them.
SAMPLES = {"smoke": (2, 2), "standard": (48, 400), "full": (None, None)}
SMOKE_SIZES = settings.Sizes(steps=2, first_teacher_steps=1, teacher_width=2, generator_channels=4)
CHANGES: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours, thresholded signs": {"threshold": settings.THRESHOLD},
    "ours, no replay": {"replays": 1},
    "ours, linear teachers": {"locality": 0},
    "ours, no warp or grain": {"warp": 0.0, "grain": 0.0},
}
SCORES = ["small-cnn", "their last", "their best"]


def run(bench: Bench) -> None:
    cases = list(product(synthetic.names(bench), synthetic.EPSILONS))
    variants: dict[str, Callable[[Dataset], tuple[Tensor, int]]] = {
        "published": partial(_published, bench, leaky=False),
        "published, leaky": partial(_published, bench, leaky=True),
        **{name: partial(_ours, bench, change, leaky=False) for name, change in CHANGES.items()},
        "ours, leaky": partial(_ours, bench, {}, leaky=True),
    }
    measurements = {
        f"{name}-{epsilon:g}": partial(_private, bench, name, epsilon) for name, epsilon in cases
    } | {_key(name): partial(_variant, bench, make) for name, make in variants.items()}
    results = bench.measure_all(
        {f"{key}-{seed}": partial(measurements[key], seed) for seed in bench.seeds for key in measurements}
    )

    def means(key: str, figures: list[str]) -> list[float]:
        return [mean(results[f"{key}-{seed}"][figure] for seed in bench.seeds) for figure in figures]

    figures = [*SCORES, "seconds"]
    rows = [[*case, *means("{}-{:g}".format(*case), figures), PUBLISHED.get(case)] for case in cases]
    bench.table("accuracy", ["data", "epsilon", *figures, "published"], rows)
    figures = ["teachers", *SCORES]
    bench.table("departures", ["variant", *figures], [[v, *means(_key(v), figures)] for v in variants])


def _key(variant: str) -> str:
    return variant.replace(",", "").replace(" ", "-")


def _recipe(bench: Bench) -> DataLensRecipe:
    return DataLensRecipe(steps=(1, 1), replays=1) if bench.size == "smoke" else DataLensRecipe()


def _private(bench: Bench, name: str, epsilon: float, seed: int) -> dict[str, Any]:
    """The product as it is, at a true epsilon."""
    data = synthetic.load(bench, name)
    made, result = synthetic.synthesize_and_score(
        bench, data, epsilon, seed, _recipe(bench), IMAGES[bench.size]
    )
    (bench.out / f"{name}-{epsilon:g}.png").write_bytes(contact_sheet(made.images, made.labels))
    return result | {"small-cnn": result["accuracy"]} | _their_scores(bench, made.images, data, seed)


def _variant(bench: Bench, make: Callable[[Dataset], tuple[Tensor, int]], seed: int) -> dict[str, Any]:
    data = synthetic.load(bench, synthetic.names(bench)[0])
    images, count = make(data)
    ours = synthetic.classifier_accuracy(bench, images, torch.arange(len(images)) % data.classes, data, seed)
    return {"teachers": count, "small-cnn": ours} | _their_scores(bench, images, data, seed)


def _their_scores(bench: Bench, images: Tensor, data: Dataset, seed: int) -> dict[str, float]:
    labels = torch.arange(len(images)) % data.classes
    found = scorer.accuracies(images, labels, data, scorer.SCHEDULES[bench.size], seed)
    return {"their last": found[-1], "their best": max(found)}


def _shards(data: Dataset, leaky: bool) -> Tensor:
    shards = balanced_shards(data.y_train) if leaky else deal(len(data.y_train), settings.SHARD_SIZE)
    return shards[torch.randperm(len(shards))]


def _published(bench: Bench, data: Dataset, leaky: bool) -> tuple[Tensor, int]:
    shards = _shards(data, leaky)[: SAMPLES[bench.size][0]]
    sizes = SMOKE_SIZES if bench.size == "smoke" else settings.Sizes()
    return train_published(data, shards, sizes, share_moments=leaky).draw(IMAGES[bench.size]), len(shards)


def _ours(bench: Bench, change: dict[str, Any], data: Dataset, leaky: bool) -> tuple[Tensor, int]:
    shards = _shards(data, leaky)[: SAMPLES[bench.size][1]]
    recipe, device = replace(_recipe(bench), **change), pick_device()
    teachers = Teachers(data.x_train[shards].to(device), data.y_train[shards].to(device), recipe)
    queries = recipe.queries(settings.EPSILON, data.classes)
    releases = SampledReleases(data, queries, teachers.top_k, teachers.count)
    generator = teach(teachers, releases, data.classes, recipe, lambda text: None)
    return generator.draw(IMAGES[bench.size]), len(shards)
