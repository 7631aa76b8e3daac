"""Tensors of which each rank of a distributed job saved a piece."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.stored import Stored


@dataclass(frozen=True, eq=False)
class Piece(Stored):
    """A block of a larger tensor."""

    start: tuple[int, ...] = ()

    @classmethod
    def at(cls, start: Sequence[int], values: Stored) -> "Piece":
        """Raises ValueError unless `start` is a place in a tensor with as many axes."""
        if len(start) != values.ndim or not all(isinstance(index, int) and index >= 0 for index in start):
            raise ValueError("impossible place for a piece")
        return cls(values.shape, values.dtype, values.read, start=tuple(start))

    @property
    def stop(self) -> tuple[int, ...]:
        """The index after its last, on each axis."""
        return tuple(map(sum, zip(self.start, self.shape, strict=True)))


def joined(pieces: Sequence[Piece], budget: Budget, least: Sequence[int] = ()) -> Stored:
    """The smallest tensor, of at least the shape `least`, that holds the pieces. Gaps read as zeros."""
    stops = [piece.stop for piece in pieces] + [checked_shape(least, budget)] * bool(least)
    shape, first = tuple(map(max, zip(*stops, strict=True))), pieces[0]
    if first.shape == shape:
        return first
    checked_shape(shape, budget)

    def read() -> Tensor:
        whole = torch.zeros(shape, dtype=first.dtype)
        for piece in pieces:
            whole[tuple(map(slice, piece.start, piece.stop))] = piece.read()
        return whole

    return Stored(shape, first.dtype, read)
