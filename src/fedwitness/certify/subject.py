"""The runs and inputs under examination, and the work on them that several certificates share."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.certify.copies import GivenCopy
from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.mathematics.votes import Shares, bound_shares
from fedwitness.certify.request import Sampling, Threat
from fedwitness.certify.smoothing import count_votes
from fedwitness.certify.workload import default_samples
from fedwitness.data import Dataset, as_inputs, load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import BATCH_SIZE, evaluating
from fedwitness.models.plain import load_state
from fedwitness.tensors import State, norm, pick_device

Runs = str | Path | Sequence[str | Path]

CRFL_SIGMA = 0.01  # the paper's smoothing noise
# The proofs are in exact arithmetic, so this many rounding errors of every weight, for each round, are taken
# off the reach. It is a chosen margin, not a derived one.
ROUNDING_ERRORS = 16


def open_runs(
    folders: Runs, public_keys: Sequence[str | Path] = (), run_code: bool = False
) -> list[Evidence]:
    """Open the runs. One that needs a public key is another's, so its model's code is not run unasked."""
    given = [folders] if isinstance(folders, str | Path) else folders
    found = [each for folder in given for each in run_folders(folder)]
    if not found:
        raise InputError("Give at least one run folder.")
    if public_keys and len(public_keys) != len(found):
        raise InputError(f"Give --public-key once for each of the {len(found)} runs, in the same order.")
    runs = [Evidence.open(each, public_keys[at] if public_keys else None) for at, each in enumerate(found)]
    first, *others = runs
    for run in others:
        if (run.start.input_shape, run.start.classes) != (first.start.input_shape, first.start.classes):
            raise InputError(f"{first.folder} and {run.folder} differ in their inputs' shape or classes.")
    for run in runs:
        if not run.start.classes or run.interface.tensors:
            raise InputError(
                f"{run.folder} has no certificates. They are about a classifier's answers, where messages "
                "hold all of it and it returns one row of class scores for each input."
            )
        if public_keys and run.settings.model.factory and not run_code:
            raise InputError(
                f"{run.folder} builds its model with its own code. Read that code and add "
                "--trust-model-code, or give --model."
            )
        # One site can keep its group from ever finishing a round. That must not silence the others.
        if not run.latest.round and not (
            run.settings.clients.groups > 1 and any(r.latest.round for r in runs)
        ):
            raise InputError(f"{run.folder} has not finished a round, so it has no trained model.")
    return runs


def default_sigma(run: Evidence) -> float:
    """Give the training noise, as in CRFL. It is never taken from the weights, which an attack can move."""
    chosen = run.settings.aggregation.noise
    return chosen if isinstance(chosen, float) and chosen > 0 else CRFL_SIGMA


@dataclass(eq=False)
class Subject:
    """The runs and inputs being certified. `head`, `shares` and `reach` are about the first run's model."""

    runs: list[Evidence]
    threat: Threat
    sampling: Sampling
    architecture: nn.Module | None = None  # in place of the one that the ledger names
    device: str = "auto"
    progress: Callable[[str], None] = lambda _: None
    inputs: Tensor = field(default_factory=lambda: torch.empty(0))
    copies: dict[Evidence, GivenCopy] = field(default_factory=dict)  # in place of the unmarked models

    @property
    def is_marked(self) -> bool:
        return any(run.settings.watermark.enabled for run in self.runs)

    @property
    def answering(self) -> str:
        """Whose answers are examined, in words."""
        several = len(self.runs) > 1
        if not self.copies:
            return f"the {'unmarked ' * self.is_marked}model{'s' * several}"
        return "the given copies" if several else f"this copy for {self.copies[self.runs[0]].entry.client}"

    def weights(self, run: Evidence) -> State:
        """Give the weights to certify: the run's marked copy if one was given, else its latest model."""
        return self.copies[run].weights if self.copies else run.weights(run.latest.model)

    def model(self, run: Evidence) -> nn.Module:
        """The run's latest model, in which exactly the trained tensors require gradients."""
        model = run.architecture.build() if self.architecture is None else copy.deepcopy(self.architecture)
        try:
            load_state(model, self.weights(run))
        except RuntimeError as error:
            raise InputError(f"The model does not fit the weights of {run.folder}: {error!s:.500}") from error
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in run.start.trainable)
        return model.to(pick_device(self.device), torch.float32).eval()

    def examine(self, inputs: Tensor) -> None:
        """Set the inputs. Where clients ran their own code, images are brought to their range."""
        run = self.runs[0]
        black, white = run.settings.watermark.input_range
        if inputs.dtype == torch.uint8 and (black, white) != (0, 1) and not run.simulated:
            inputs = black + (white - black) * as_inputs(inputs)
        self.inputs = inputs

    def scores(self, run: Evidence) -> Tensor:
        model, device = self.first_model if run is self.runs[0] else self.model(run), pick_device(self.device)
        with evaluating(model):
            return torch.cat([model(as_inputs(x.to(device))).cpu() for x in self.inputs.split(BATCH_SIZE)])

    @cached_property
    def ballots(self) -> list[Tensor]:
        """Every run's scores."""
        self.progress(f"Counting the votes of {len(self.runs)} models on {len(self.inputs)} inputs.")
        return [self.scores(run) for run in self.runs]

    @cached_property
    def first_model(self) -> nn.Module:
        return self.model(self.runs[0])

    @cached_property
    def head(self) -> LinearHead | None:
        return LinearHead.find(self.first_model, self.runs[0].start.input_shape)

    @cached_property
    def dataset(self) -> Dataset:
        """The data that the ledger's settings name."""
        run = self.runs[0]
        if run.settings.data is None:
            raise InputError(f"The settings of {run.folder} name no data.")
        return load_dataset(run.settings.data, run.encoding)

    @property
    def sigma(self) -> float:
        return self.sampling.sigma or default_sigma(self.runs[0])

    @cached_property
    def samples(self) -> int:
        return self.sampling.samples or default_samples(self.first_model, self.runs[0].start.input_shape)

    @cached_property
    def shares(self) -> Shares:
        self.progress(f"Counting the votes of {self.samples} noisy models on {len(self.inputs)} inputs.")
        selection, estimation = (
            count_votes(self.first_model, self.inputs, self.sigma, models)
            for models in (max(10, self.samples // 10), self.samples)
        )
        return bound_shares(selection, estimation, self.sampling.alpha, self.sampling.bound)

    @property
    def smoothing(self) -> dict[str, float | str]:
        return {"sigma": self.sigma, "samples": self.samples, "bound": self.sampling.bound}

    def reach(self, rounds: int) -> tuple[np.ndarray, np.ndarray]:
        """Predictions, and how far the weights may move without changing each, less `rounds` of rounding.

        Exact for a linear head, whose smoothed and plain predictions are the same. Otherwise by smoothing.
        """
        if self.head:
            predictions, reach = self.head.reach(self.inputs)
        else:
            predictions, reach = self.shares.predictions, self.shares.reach(self.sigma)
        run = self.runs[0]
        trained = list(map(self.weights(run).__getitem__, run.start.trainable))
        precision = max(torch.finfo(dtype).eps for dtype in {torch.float32, *(t.dtype for t in trained)})
        return predictions, reach - ROUNDING_ERRORS * precision * rounds * norm(trained)
