"""The ways to see a tensor as a matrix, and the samples by which two matrices are compared."""

import itertools
import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.errors import InputError
from fedwitness.verification.loading.state import explained
from fedwitness.verification.loading.stored import Stored

MOST_TURNED_AXES = 5  # a Conv3d weight's, which have 120 orders
_LARGEST_KERNEL = 32  # along one axis; mirroring a longer one is no convention
_GOLDEN = (5**0.5 - 1) / 2
_TINY = 1e-30


class Turn(NamedTuple):
    """An order of a tensor's axes, and the shape that the tensor is then given."""

    axes: tuple[int, ...]
    shape: tuple[int, ...]
    mirrored: int = 0  # so many of the last axes run backwards, as the kernels of Flax's ConvTranspose do
    crop: int = 0  # a line may also be just the start (1) or the end (-1) of a longer one

    def of(self, tensor: Tensor) -> Tensor:
        """The tensor, turned."""
        tensor = tensor.permute(self.axes)
        if self.crop:
            return tensor[:, : self.shape[1]] if self.crop > 0 else tensor[:, -self.shape[1] :]
        return (tensor.flip(list(range(-self.mirrored, 0))) if self.mirrored else tensor).reshape(self.shape)

    def back(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor of that shape which this turn, if it mirrors nothing, makes into `tensor`."""
        return tensor.reshape([shape[axis] for axis in self.axes]).movedim(
            tuple(range(len(shape))), self.axes
        )

    def moves(self, shape: Sequence[int]) -> bool:
        """Whether the turn changes the order of the values in a tensor of that shape."""
        long = [axis for axis in self.axes if shape[axis] > 1]
        return long != sorted(long) or bool(self.mirrored)

    def later(self, tensor: Stored) -> Stored:
        """The tensor, turned when it is read."""
        if self.shape == tensor.shape and not self.moves(self.shape):
            return tensor
        return Stored(self.shape, tensor.dtype, lambda: self.of(tensor.read()))


def with_last(shape: Sequence[int], last: Sequence[int]) -> Turn:
    """The turn that makes a matrix whose lines run along the axes `last`."""
    length = math.prod(shape[axis] for axis in last)
    first = (axis for axis in range(len(shape)) if axis not in last)
    return Turn((*first, *last), (math.prod(shape) // length, length))


@lru_cache(4096)
def turns(shape: tuple[int, ...], line: tuple[int, ...]) -> list[Turn]:
    """The ways to see a tensor as lines, each of which may be a block of the shape `line`."""
    length, ends = math.prod(line), _ends(line)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if len(long) == 1:  # a flattened tensor
        size = math.prod(shape)
        return (
            []
            if size % length or size == length
            else [Turn(tuple(range(len(shape))), (size // length, length))]
        )
    kernel = tuple(size for size in line[1:] if size > 1)
    found = []
    for count in range(1, len(long) + 1):
        orders = (
            itertools.permutations(long, count) if len(long) <= MOST_TURNED_AXES else [tuple(long[-count:])]
        )
        for last in orders:
            sizes = tuple(shape[axis] for axis in last)
            # Either side may have split an axis, as Flax splits attention's outputs into heads.
            if math.prod(sizes) == length and (_ends(sizes) <= ends or ends <= _ends(sizes)):
                found.append(with_last(shape, last))
                if sizes[-len(kernel) :] == kernel and max(kernel) <= _LARGEST_KERNEL:
                    found.append(found[-1]._replace(mirrored=len(kernel)))
    return sorted(found, key=lambda turn: turn.moves(shape))


def paired_axes(own: Turn, shape: Sequence[int], turn: Turn, theirs: Sequence[int]) -> tuple[int, ...] | None:
    """Where two turns make our matrix and a tensor alike: the tensor's axis for each of the matrix's."""
    if len(shape) != len(theirs) or shape.count(1) != theirs.count(1):
        return None
    ours = sorted(own.axes, key=lambda axis: shape[axis] == 1)
    pairs = dict(zip(ours, sorted(turn.axes, key=lambda axis: theirs[axis] == 1), strict=True))
    return tuple(pairs[axis] for axis in range(len(shape)))


def crops(shape: tuple[int, ...], line: tuple[int, ...]) -> list[Turn]:
    """The ways to see the ends of a matrix's lines as shorter ones, where two layers lie side by side."""
    orders = [(0, 1), (1, 0)] if len(shape) == 2 and len(line) == 1 else []
    return [
        Turn((a, b), (shape[a], *line), crop=end) for a, b in orders if shape[b] > line[0] for end in (1, -1)
    ]


def _ends(sizes: Sequence[int]) -> set[int]:
    return {1, *itertools.accumulate(sizes, operator.mul)}


@lru_cache(256)
def spread(size: int, count: int) -> Tensor:
    """Up to `count` ascending places below `size`, which fall in with no period, such as that of heads."""
    if size <= count:
        return torch.arange(size)
    return (torch.arange(count, dtype=torch.float64) * _GOLDEN % 1 * size).long().unique()


def levelled_lines(sample: Tensor) -> Tensor:
    """The lines as unit vectors, with any scaling of rows and columns taken out."""
    sample = (sample if sample.dtype == torch.float64 else sample.float()).nan_to_num(0, 0, 0)
    for axis in 1, 0:  # by the largest value first, since a square could overflow
        sample = sample / sample.abs().amax(axis, keepdim=True).clamp(min=torch.finfo(sample.dtype).tiny)
    sample = sample.float()
    for axis in 1, 0, 1:
        sample = normalize(sample, dim=axis, eps=_TINY)
    return sample


def readable(tensor: Stored) -> Tensor | None:
    """The tensor's values, or None if it is damaged. A damaged decoy must not end the search."""
    with suppress(InputError), explained(""):
        return tensor.values() if tensor.dtype.itemsize == 1 else tensor.read()
    return None
