"""Tensors grouped by the module that owns them, and measures of how alike two such layers are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedwitness.tensors import State

COUNTER = "num_batches_tracked"
_SKETCH_ROWS, _SKETCH_COLUMNS = 32, 256
_QUANTILES, _SAMPLE = 33, 2**16


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def outline(tensor: Tensor) -> tuple[int, ...]:
    """What no change of width alters: the number of dimensions and a convolution's kernel size."""
    return (tensor.ndim, *(tensor.shape[2:] if tensor.ndim > 3 else ()))


@dataclass(eq=False)
class Layer:
    name: str
    tensors: State  # by the last part of their names

    @cached_property
    def core(self) -> State:
        """The tensors that tell what sort of layer this is. A bias may come and go, so it does not."""
        leaves = sorted(self.tensors.keys() - {"bias", COUNTER}) or sorted(self.tensors)
        return {leaf: self.tensors[leaf] for leaf in leaves}

    @cached_property
    def kind(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        return tuple((leaf, outline(tensor)) for leaf, tensor in self.core.items())

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.core.values())

    @property
    def is_batch_norm(self) -> bool:
        return "running_var" in self.tensors

    @property
    def has_matrix(self) -> bool:
        return "weight" in self.tensors and self.tensors["weight"].ndim > 1

    @cached_property
    def sketch(self) -> Tensor:
        """A unit vector from a corner of each tensor. Rows are normalised, so fusing leaves it unchanged."""
        parts = []
        for tensor in self.core.values():
            if tensor.ndim > 1:
                rows = tensor[:_SKETCH_ROWS].flatten(1)[:, :_SKETCH_COLUMNS].double()
            else:
                rows = tensor.reshape(1, -1)[:, : _SKETCH_ROWS * _SKETCH_COLUMNS].double()
                rows = rows - rows.mean()
            parts.append(torch.nn.functional.normalize(rows, dim=1).flatten())
        return torch.nn.functional.normalize(torch.cat(parts).nan_to_num(0, 0, 0), dim=0)

    @cached_property
    def quantiles(self) -> Tensor:
        return torch.stack([quantiles(tensor) for tensor in self.core.values()])


def layers_of(tensors: Mapping[str, Tensor]) -> list[Layer]:
    grouped: dict[str, State] = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        grouped.setdefault(layer, {})[leaf] = tensor
    return [Layer(name, members) for name, members in grouped.items()]


def quantiles(tensor: Tensor) -> Tensor:
    """The spread of a tensor's values, which reordering its units leaves unchanged."""
    values = tensor.flatten()
    values = values[:: len(values) // _SAMPLE | 1].double().nan_to_num(0, 0, 0).sort().values
    return values[((torch.arange(_QUANTILES) + 0.5) * len(values) / _QUANTILES).long()]


def relative_gap(first: Tensor, second: Tensor) -> float:
    """Between 0 and 1: how far apart two sets of quantiles are."""
    return float(((first - second).abs().sum(-1) / (first.abs() + second.abs()).sum(-1).add(1e-30)).mean())


def value_distance(first: Layer, second: Layer) -> float:
    """One minus the correlation of the two layers; infinite where chance could explain that correlation."""
    if first.shapes != second.shapes:
        return math.inf
    correlation = float(first.sketch @ second.sketch)
    chance = min(0.98, max(0.5, 4 / math.sqrt(len(first.sketch))))
    return max(0.0, 1 - correlation) if correlation > chance else math.inf


def spread_distance(first: Layer, second: Layer) -> float:
    """A weaker likeness, for layers whose units were reordered, added or removed."""
    sizes = zip(sum(first.shapes, ()), sum(second.shapes, ()), strict=True)
    resizing = sum(abs(math.log(a / b)) for a, b in sizes) / len(first.shapes)
    return relative_gap(first.quantiles, second.quantiles) + 0.1 * resizing
