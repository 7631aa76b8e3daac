"""A leaker and its copies, from a configuration or a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedwitness.data import Dataset, load_dataset, load_local, partition
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.models import accuracy, build_model
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.settings import Settings
from fedwitness.tensors import State, pick_device
from fedwitness.verification.loading import load_suspect


@dataclass(frozen=True)
class Workshop:
    leaker: Leaker
    data: Dataset

    def load(self, paths: Sequence[Path]) -> list[State]:
        template = self.leaker.holding(self.leaker.model.state_dict()).cpu().state_dict()
        return [load_suspect(path, template).whole_model(f"Attacking {path}") for path in paths]

    def score(self, state: State) -> float | None:
        """Accuracy on the test split, if there is one. Also checks that the model runs at these widths."""
        model = self.leaker.holding(state)
        try:
            model(self.leaker.inputs(2))
        except RuntimeError as error:
            raise InputError(f"The model's code does not run with layers of these widths: {error}") from error
        score = accuracy(model, self.data.x_test, self.data.y_test)
        return None if math.isnan(score) else score


def open_workshop(
    source: Settings | Evidence, model: nn.Module | None, data: Path | None, client: int, seed: int
) -> Workshop:
    """The leaker has the file `data`, or else that client's share of the configured data."""
    settings = source.settings if isinstance(source, Evidence) else source
    if isinstance(source, Evidence) and data:
        dataset = load_local(data, source.start.input_shape, source.start.classes, source.encoding)
        shape, classes = source.start.input_shape, source.start.classes
    elif settings.data:
        dataset = load_dataset(settings.data)
        shape, classes = dataset.input_shape, dataset.classes
        if data:
            dataset = load_local(data, shape, classes, dataset.encoding)
    else:
        raise InputError(
            "These settings have no [data] table. Give --run, and the leaker's data with --data."
        )
    x, y = dataset.x_train, dataset.y_train
    if settings.data and not data:
        if client >= settings.clients.count:
            raise InputError(f"--client is {client}, but clients run from 0 to {settings.clients.count - 1}.")
        rows = partition(dataset, settings.data, settings.clients.count, settings.seed)[client]
        x, y = x[rows], y[rows]
    if model is None:
        unloaded = settings.model.model_copy(update={"weights": None})
        model = (
            source.architecture.build()
            if isinstance(source, Evidence)
            else build_model(unloaded, shape, classes)
        )
    return Workshop(Leaker(model.to(pick_device()), x, y, settings.training, seed), dataset)
