"""All that the search knows of a run: the names, shapes and values of an unmarked model."""

from collections.abc import Container, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedwitness.verification.loading.encodings import plain_template
from fedwitness.verification.loading.stored import Stored, Tensors


class LowRank(NamedTuple):
    """An adapter's change to a layer, `up @ down`, with a row for each output unit.

    The factors are float32 or float64. Multiply before rounding: their scales may be extreme, and cancel.
    """

    up: Tensor  # (outputs, rank), already times the adapter's scale
    down: Tensor  # (rank, inputs), of the same type; a convolution's inputs are flattened
    stored_up: Tensor  # without the scale, whose rounding would hide that a file is a copy bit for bit


class OwnAdapter(NamedTuple):
    """One of the run's unmarked adapters, with each factor flattened to two axes."""

    up: Tensor
    down: Tensor
    scale: float


class Template:
    """An unmarked model. A zero stands for a value that is not known, as most are to a bundle's checker.

    `weights` is its state_dict without the adapters, and may be lazy. `adapters` go by their weight's name.
    """

    def __init__(self, weights: Mapping[str, Tensor], adapters: Mapping[str, OwnAdapter]) -> None:
        def read(name: str) -> Tensor:
            return weights[name].detach().cpu()

        self.own = {name: Stored(tuple(t.shape), t.dtype, partial(read, name)) for name, t in weights.items()}
        # Suspects are matched against these plain weights, whatever way the model stores them.
        self.tensors, self.plain_names = plain_template(self.own)
        self.own_names = {plain.name: own for own, plain in self.plain_names.items() if not plain.factor}
        self.floats: Tensors = {n: t for n, t in self.tensors.items() if t.dtype.is_floating_point and t.size}
        self.matrices: Tensors = {name: t for name, t in self.floats.items() if is_matrix(t)}
        self.adapters = {self.plain_names[name].name: each for name, each in adapters.items()}

    def twin(self, name: str, among: Container[str]) -> str | None:
        """Another tensor that this one is tied to. Equal values show a tie, unless they are one constant."""
        same = [
            n for n, tensor in self.floats.items() if n in among and tensor.shape == self.floats[name].shape
        ]
        if not same or (values := known_values(self.floats[name])) is None or values.min() == values.max():
            return None
        return next((other for other in same if torch.equal(values, self.floats[other].read())), None)


def known_values(tensor: Stored) -> Tensor | None:
    """The values of one of a template's tensors, or None if none is known."""
    values = tensor.read()
    return values if any(values.stride()) and values.any() else None  # a blank is one zero, expanded


def is_matrix(tensor: Stored) -> bool:
    """Whether the tensor has two or more axes that are longer than 1."""
    return sum(size > 1 for size in tensor.shape) > 1
