"""Tensors grouped by the module that owns them, and measures of how alike two such layers are."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedwitness.verification.loading.stored import Stored, Tensors

COUNTER = "num_batches_tracked"
_SKETCH_ROWS, _SKETCH_COLUMNS = 32, 256  # with 8,192 values, unrelated layers correlate by about 0.01
_QUANTILES = 33  # enough to follow a distribution's shape; odd, so that the median is one of them
_SAMPLE = 2**16  # values to take the quantiles from, which settles them to about 1%
# A correlation counts if it is four standard deviations from chance. It must reach the first figure anyway,
# as unrelated trained layers share some structure, and need not pass the second, which rounding allows.
_SIGMAS, _LEAST_ALIKE, _SURELY_ALIKE = 4, 0.5, 0.98
_RESIZING_COST = 0.1  # small, so that a change of width only decides between layers of like spread
_CONSTANT_TABLE = re.compile(r"mask|bias$")  # attention masks, which GPT-2 calls `bias`


def dotted(*parts: str) -> str:
    """Join the parts of a name, leaving out empty ones."""
    return ".".join(filter(None, parts))


def outline(tensor: Stored) -> tuple[int, ...]:
    """What no change of width alters: the number of dimensions and a 2-D or 3-D convolution's kernel size."""
    return (tensor.ndim, *(tensor.shape[2:] if tensor.ndim > 3 else ()))


def is_matrix(name: str, tensor: Stored) -> bool:
    """Whether this is the weight of a linear, convolutional, recurrent or embedding layer, or the like."""
    return tensor.ndim > 1 and not _CONSTANT_TABLE.search(name.rpartition(".")[2])


@dataclass(eq=False)
class Layer:
    """One module's tensors."""

    name: str
    tensors: Tensors  # by the last part of their names

    @cached_property
    def core(self) -> Tensors:
        """The tensors that tell what sort of layer this is. A bias may come and go, so it does not."""
        leaves = sorted(self.tensors.keys() - {"bias", COUNTER}) or sorted(self.tensors)
        return {leaf: self.tensors[leaf] for leaf in leaves}

    @cached_property
    def kind(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The core tensors' names and outlines, which no change of width alters."""
        return tuple((leaf, outline(tensor)) for leaf, tensor in self.core.items())

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The core tensors' shapes."""
        return tuple(tensor.shape for tensor in self.core.values())

    @property
    def is_batch_norm(self) -> bool:
        """Whether the layer keeps running statistics."""
        return "running_var" in self.tensors

    @property
    def has_matrix(self) -> bool:
        """Whether the layer has a weight of two or more axes."""
        return "weight" in self.tensors and self.tensors["weight"].ndim > 1

    @cached_property
    def sketch(self) -> Tensor:
        """A unit vector from a corner of each tensor. Rows are normalised, so fusing leaves it unchanged."""
        parts = []
        for tensor in (stored.read() for stored in self.core.values()):
            if tensor.ndim > 1:
                rows = tensor[:_SKETCH_ROWS].flatten(1)[:, :_SKETCH_COLUMNS].double()
            else:
                rows = tensor.reshape(1, -1)[:, : _SKETCH_ROWS * _SKETCH_COLUMNS].double()
                rows = rows - rows.mean()
            parts.append(torch.nn.functional.normalize(rows, dim=1).flatten())
        return torch.nn.functional.normalize(torch.cat(parts).nan_to_num(0, 0, 0), dim=0)

    @cached_property
    def quantiles(self) -> Tensor:
        """The core tensors' quantiles, a row each."""
        return torch.stack([quantiles(tensor.read()) for tensor in self.core.values()])


def alone(name: str, tensor: Stored) -> Layer:
    """One tensor as a layer, so that it can be compared with another."""
    return Layer(name, {"": tensor})


def layers_of(tensors: Tensors) -> list[Layer]:
    """Group the tensors by the module that owns them."""
    grouped: dict[str, Tensors] = {}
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
    total = (first.abs() + second.abs()).sum(-1).clamp(min=torch.finfo(first.dtype).tiny)
    return float(((first - second).abs().sum(-1) / total).mean())


def value_distance(first: Layer, second: Layer) -> float:
    """One minus the correlation of the two layers; infinite where chance could explain that correlation."""
    if first.shapes != second.shapes:
        return math.inf
    correlation = float(first.sketch @ second.sketch)
    chance = min(_SURELY_ALIKE, max(_LEAST_ALIKE, _SIGMAS / math.sqrt(len(first.sketch))))
    return max(0.0, 1 - correlation) if correlation > chance else math.inf


def spread_distance(first: Layer, second: Layer) -> float:
    """A weaker likeness, for layers whose units were reordered, added or removed."""
    sizes = zip(sum(first.shapes, ()), sum(second.shapes, ()), strict=True)
    resizing = sum(abs(math.log(a / b)) for a, b in sizes) / len(first.shapes)
    return relative_gap(first.quantiles, second.quantiles) + _RESIZING_COST * resizing
