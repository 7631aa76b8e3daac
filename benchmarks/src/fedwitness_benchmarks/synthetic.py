"""What synthetic images are worth: the real accuracy of a classifier that was trained on them alone."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from fedwitness.client.training import train_locally
from fedwitness.data import DEMO_DATA, Dataset, load_dataset
from fedwitness.models import accuracy, build_model
from fedwitness.privacy.synthesis import Recipe, Synthesis, synthesize
from fedwitness.privacy.synthesis.sheet import contact_sheet
from fedwitness.settings.task import DataSettings, ModelSettings, TrainingSettings
from fedwitness.tensors import pick_device
from fedwitness_benchmarks.harness import Bench

EPSILONS = (1.0, 10.0)  # those of DataLens's Table 1
BATCH_SIZE = 128  # a convention
STEPS = {"smoke": 20, "standard": 1000, "full": 1000}  # fixed in advance, never tuned on the test split
MEAN_IMAGES = 1500  # 150 a class settle its mean
# Wang et al., DataLens (CCS 2021), Table 1, at delta 1e-5.
PUBLISHED = {
    ("mnist", 1.0): 0.7123,
    ("mnist", 10.0): 0.8066,
    ("fashion-mnist", 1.0): 0.6478,
    ("fashion-mnist", 10.0): 0.7061,
}


def names(bench: Bench) -> tuple[str, ...]:
    return ("sample",) if bench.size == "smoke" else ("mnist", "fashion-mnist")


def load(bench: Bench, name: str) -> Dataset:
    return load_dataset(DataSettings(path=DEMO_DATA if name == "sample" else bench.data(name)))


def classifier_accuracy(bench: Bench, x: Tensor, y: Tensor, data: Dataset, seed: int) -> float:
    """A fixed number of steps, scored once: nothing is chosen by looking at the test split."""
    model = build_model(ModelSettings(), data.input_shape, data.classes, seed).to(pick_device())
    training = TrainingSettings(steps=STEPS[bench.size], batch_size=BATCH_SIZE, optimizer="adam", lr=1e-3)
    train_locally(model, x, y, training, seed)
    return accuracy(model, data.x_test, data.y_test)


def class_means_accuracy(x: Tensor, y: Tensor, data: Dataset) -> float:
    """The accuracy of the nearest class mean. Unlike a network, it cannot learn a generator's artefacts."""
    x, y = x[:MEAN_IMAGES].flatten(1) / 255, y[:MEAN_IMAGES]
    classes = y.unique()
    means = torch.stack([x[y == label].mean(0) for label in classes])
    nearest = classes[torch.cdist(data.x_test.flatten(1) / 255, means).argmin(1)]
    return float((nearest == data.y_test).float().mean())


def synthesize_and_score(
    bench: Bench,
    data: Dataset,
    epsilon: float,
    seed: int,
    recipe: Recipe | None = None,
    count: int | None = None,
) -> tuple[Synthesis, dict[str, Any]]:
    started = time.monotonic()
    made = synthesize(
        data.x_train,
        data.y_train,
        data.classes,
        epsilon,
        count=count,
        device=str(pick_device()),
        recipe=recipe,
    )
    seconds = time.monotonic() - started
    score = classifier_accuracy(bench, made.images, made.labels, data, seed)
    by_means = class_means_accuracy(made.images, made.labels, data)
    return made, {"accuracy": score, "class_means": by_means, "seconds": seconds} | asdict(made.guarantee)


def compare(bench: Bench, data_names: Sequence[str], recipe: Recipe | None = None) -> None:
    """A table of each data set at both budgets, over the seeds, beside DataLens's figures and real images.

    With a `recipe`, it also has the accuracy of the nearest class mean.
    """
    cases = list(product(data_names, EPSILONS))
    results = bench.measure_all(
        {
            f"{name}-{epsilon:g}-{seed}": partial(_on_synthetic, bench, name, epsilon, seed, recipe)
            for seed, (name, epsilon) in product(bench.seeds, cases)
        }
        | {
            f"{name}-real-{seed}": partial(_on_real, bench, name, seed)
            for seed, name in product(bench.seeds, data_names)
        }
    )
    rows = []
    for name, epsilon in cases:
        measured = [results[f"{name}-{epsilon:g}-{seed}"] for seed in bench.seeds]
        scores = [result["accuracy"] for result in measured]
        real = mean(results[f"{name}-real-{seed}"]["accuracy"] for seed in bench.seeds)
        seconds = mean(result["seconds"] for result in measured)
        published = PUBLISHED.get((name, epsilon))
        by_means = _spread([result["class_means"] for result in measured]) if recipe else []
        rows.append([name, epsilon, *_spread(scores), published, real, seconds, *by_means])
    header = ["data", "epsilon", "accuracy", "lowest", "highest", "published", "on real images", "seconds"]
    header += ["class means", "their lowest", "their highest"] if recipe else []
    bench.table("accuracy", header, rows)


def _spread(scores: list[float]) -> list[float]:
    return [mean(scores), min(scores), max(scores)]


def _on_synthetic(
    bench: Bench, name: str, epsilon: float, seed: int, recipe: Recipe | None
) -> dict[str, Any]:
    made, result = synthesize_and_score(bench, load(bench, name), epsilon, seed, recipe)
    (bench.out / f"{name}-{epsilon:g}.png").write_bytes(contact_sheet(made.images, made.labels))
    return result


def _on_real(bench: Bench, name: str, seed: int) -> dict[str, Any]:
    data = load(bench, name)
    return {"accuracy": classifier_accuracy(bench, data.x_train, data.y_train, data, seed)}
