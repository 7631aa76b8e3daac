"""What a leaker has to work with, from a configuration or a run. Each part is loaded once it is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from fedwitness.data import Dataset, load_dataset, load_local, partition
from fedwitness.data.npz import read_inputs
from fedwitness.errors import InputError
from fedwitness.evidence.outputs import check_output
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import write_tensors
from fedwitness.models import accuracy, build_model
from fedwitness.models.interface import Interface
from fedwitness.research.attacks.removal.catalogue import ATTACKS, Need
from fedwitness.research.attacks.removal.copies import outline_of, read_copy, shared_blanks
from fedwitness.research.attacks.removal.leaker import Leaker, Outline
from fedwitness.research.attacks.removal.projecting import INPUTS
from fedwitness.server.copy_files import check_destination, write_copy
from fedwitness.settings import Settings
from fedwitness.tensors import State, pick_device, state_of
from fedwitness.verification.loading import load_suspect

ON_ANY_MODEL = ", ".join(name for name, each in ATTACKS.items() if each.need() == "weights")


@dataclass(frozen=True)
class Workshop:
    """The leaker has the file `own_data`, or else that client's share of the configured data."""

    source: Settings | Evidence
    own_model: nn.Module | None = None
    own_data: Path | None = None
    client: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        count = self._settings.clients.count
        if self._settings.data and not self.own_data and self.client >= count:
            raise InputError(f"--client is {self.client}, but clients run from 0 to {count - 1}.")

    def equipped(self, need: Need, name: str) -> Leaker | Outline:
        """Give what the attack of that name needs, or raise InputError that says what is lacking."""
        if need == "weights":
            return outline_of(self._run, self.seed) if self._run else self._with_random_inputs.outline
        if problem := self._obstacle(need):
            raise InputError(f"{name} {problem} These attacks work on any model: {ON_ANY_MODEL}.")
        if need == "model":
            return self._with_random_inputs
        if not (self.own_data or self._settings.data):
            raise InputError(f"{name} needs the leaker's data, and the run has no [data]. Give --data.")
        if self._interface.classes:
            return self.leaker
        assert self.own_data
        (kind,) = self._interface.inputs
        (inputs,) = read_inputs(self.own_data, {kind.name: kind.shape}, INPUTS)
        return replace(self._with_random_inputs, x=inputs.float(), y=torch.zeros(len(inputs)))

    @cached_property
    def leaker(self) -> Leaker:
        """The leaker of a classifier, with its labelled data."""
        data, settings = self._data, self._settings
        rows: Tensor | slice = slice(None)
        if settings.data and not self.own_data:
            rows = partition(data, settings.data, settings.clients.count, settings.seed)[self.client]
        return replace(self._with_random_inputs, x=data.x_train[rows], y=data.y_train[rows])

    def load(self, paths: Sequence[Path], need: Need) -> list[State]:
        """Read the copies. For an attack that runs the model, add the tensors that no copy holds."""
        if self._run:
            states = [read_copy(self._run, path) for path in paths]
        else:
            template = state_of(self._model)
            states = [load_suspect(path, template).whole_model(f"Attacking {path}") for path in paths]
        return states if need == "weights" else [self._runnable(state) for state in states]

    def check_output(self, out: Path) -> None:
        """Raise InputError unless `write` could put a model there, and would replace nothing else."""
        check_destination(self._run, out) if self._run else check_output(out, ".safetensors")

    def write(self, state: State, out: Path) -> None:
        """Save the model as a copy of the run is saved: in its own dtypes, with tied tensors equal."""
        if self._run:
            tied = self._run.interface.with_aliases(state)
            like = state | self._run.blank_base | shared_blanks(self._run)
            write_copy(self._run, {name: tied[name].to(like[name].dtype) for name in state}, out)
        else:
            write_tensors(out, state)

    def score(self, state: State) -> float | None:
        """Accuracy on the test split, if the model is a classifier and has one at hand."""
        if self._test_split is None:
            return None
        score = accuracy(self._with_random_inputs.holding(self._runnable(state)), *self._test_split)
        return None if math.isnan(score) else score

    def _obstacle(self, need: Need) -> str | None:
        interface = self._interface
        first, usual = interface.inputs[0], Interface(interface.inputs)
        if need == "labels" and not interface.classes:
            return (
                "is for classifiers, since it trains with cross-entropy or reads class scores. Train the "
                "copy with your own loop, and trace what that saves."
            )
        if self._run and self._run.layout and self._run.layout.adapters:
            return "runs and edits a whole model, and this run's copies are adapters."
        is_usual = (interface.arguments, interface.keywords) == (usual.arguments, usual.keywords)
        if not (is_usual and getattr(torch, first.dtype).is_floating_point):
            return "needs a model whose one argument is a tensor of real numbers."
        return None

    def _runnable(self, state: State) -> State:
        whole, leaker = state_of(self._model) | state, self._with_random_inputs
        try:
            (model := leaker.holding(whole))(leaker.inputs(2))
        except RuntimeError as error:
            raise InputError(f"The model's code does not run with layers of these widths: {error}") from error
        return state_of(model)

    @property
    def _run(self) -> Evidence | None:
        return self.source if isinstance(self.source, Evidence) else None

    @property
    def _settings(self) -> Settings:
        return self.source.settings if isinstance(self.source, Evidence) else self.source

    @cached_property
    def _interface(self) -> Interface:
        if self._run:
            return self._run.interface
        return Interface.of_classifier(self._configured.input_shape, self._configured.classes)

    @cached_property
    def _configured(self) -> Dataset:
        if self._settings.data is None:
            raise InputError(
                "These settings have no [data] table, which gives the model's shape. Give --run."
            )
        return load_dataset(self._settings.data)

    @cached_property
    def _data(self) -> Dataset:
        if not self.own_data:
            return self._configured
        encoding = (self._run or self._configured).encoding
        return load_local(self.own_data, self._interface.inputs[0].shape, self._interface.classes, encoding)

    @cached_property
    def _test_split(self) -> tuple[Tensor, Tensor] | None:
        if self._obstacle("labels"):
            return None
        try:
            return (self._data.x_test, self._data.y_test) if len(self._data.y_test) else None
        except InputError:
            if self.own_data:
                raise
            return None  # the run's data is not on this machine, and the attack itself may need none

    @cached_property
    def _model(self) -> nn.Module:
        if self._run:
            architecture = self._run.architecture
            model = architecture.fitted(self.own_model) if self.own_model else architecture.build()
        else:
            unloaded = self._settings.model.model_copy(update={"weights": None})
            shape, classes = self._interface.inputs[0].shape, self._interface.classes
            model = self.own_model or build_model(unloaded, shape, classes)
        return model.float().to(pick_device())

    @cached_property
    def _with_random_inputs(self) -> Leaker:
        """These inputs show how the layers are wired, and nothing more."""
        inputs = torch.rand(2, *self._interface.inputs[0].shape, generator=torch.Generator())
        return Leaker(self._model, inputs, torch.zeros(2), self._settings.training, self.seed)
