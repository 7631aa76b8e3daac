"""What synthetic images are worth: the real accuracy of a classifier that was trained on them alone."""

import time
from typing import Any

from torch import Tensor

from fedwitness.client.training import train_locally
from fedwitness.data import DEMO_DATA, Dataset, load_dataset
from fedwitness.models import accuracy, build_model
from fedwitness.privacy.synthesis import Synthesis, synthesize
from fedwitness.privacy.synthesis.recipe import Recipe
from fedwitness.research.bench.harness import Bench
from fedwitness.settings.task import DataSettings, ModelSettings, TrainingSettings
from fedwitness.tensors import pick_device

EPSILONS = (1.0, 10.0)  # those of DataLens's Table 1
BATCH_SIZE = 128  # a convention
STEPS = {"smoke": 20, "standard": 1000, "full": 1000}  # fixed in advance, never tuned on the test split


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
    return made, {"accuracy": score, "epsilon": made.guarantee.epsilon, "seconds": seconds}
