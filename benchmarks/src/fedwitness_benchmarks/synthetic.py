"""What synthetic images are worth: the real accuracy of a classifier that was trained on them alone."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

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
STEPS, SMOKE_STEPS = 1000, 20  # fixed in advance, never tuned on the test split


def names(bench: Bench) -> tuple[str, ...]:
    return ("sample",) if bench.size == "smoke" else ("mnist", "fashion-mnist")


def load(bench: Bench, name: str) -> Dataset:
    return load_dataset(DataSettings(path=DEMO_DATA if name == "sample" else bench.data(name)))


def classifier_accuracy(
    bench: Bench, x: Tensor, y: Tensor, data: Dataset, seed: int, steps: int = STEPS
) -> float:
    """A fixed number of steps, scored once: nothing is chosen by looking at the test split."""
    model = build_model(ModelSettings(), data.input_shape, data.classes, seed).to(pick_device())
    steps = SMOKE_STEPS if bench.size == "smoke" else steps
    training = TrainingSettings(steps=steps, batch_size=BATCH_SIZE, optimizer="adam", lr=1e-3)
    train_locally(model, x, y, training, seed)
    return accuracy(model, data.x_test, data.y_test)


def synthesize_and_score(
    bench: Bench,
    data: Dataset,
    epsilon: float,
    seed: int,
    recipe: Recipe | None = None,
    count: int | None = None,
    steps: int = STEPS,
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
    score = classifier_accuracy(bench, made.images, made.labels, data, seed, steps)
    return made, {"accuracy": score, "seconds": seconds} | asdict(made.guarantee)


def compare(bench: Bench, data_names: Sequence[str]) -> None:
    """A table of each data set at both budgets, over the seeds, beside real images."""
    cases = list(product(data_names, EPSILONS))
    results = bench.measure_all(
        {
            f"{name}-{epsilon:g}-{seed}": partial(_on_synthetic, bench, name, epsilon, seed)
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
        rows.append([name, epsilon, mean(scores), min(scores), max(scores), real, seconds])
    header = ["data", "epsilon", "accuracy", "lowest", "highest", "on real images", "seconds"]
    bench.table("accuracy", header, rows)


def _on_synthetic(bench: Bench, name: str, epsilon: float, seed: int) -> dict[str, Any]:
    made, result = synthesize_and_score(bench, load(bench, name), epsilon, seed)
    (bench.out / f"{name}-{epsilon:g}.png").write_bytes(contact_sheet(made.images, made.labels))
    return result


def _on_real(bench: Bench, name: str, seed: int) -> dict[str, Any]:
    data = load(bench, name)
    return {"accuracy": classifier_accuracy(bench, data.x_train, data.y_train, data, seed)}
