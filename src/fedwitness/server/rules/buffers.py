"""BatchNorm's running statistics, which no fixed bound can protect: their scale is the data's."""

from array import array
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedwitness.certify.defences.clipping import AUTO_UPDATE_MULTIPLE
from fedwitness.tensors import State


class BufferVotes:
    """A round's changes to the buffers, with one vote a client."""

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        # One block. Small tensors kept from every reply would stop malloc from reusing the gaps between them.
        self._values = array("d")
        self._count = 0

    def add(self, changes: State) -> None:
        self._shapes = self._shapes or {name: change.shape for name, change in changes.items()}
        for name in self._shapes:
            self._values.frombytes(changes[name].double().numpy().tobytes())
        self._count += 1

    def median(self) -> State:
        """Even half of the clients cannot move a value further than an honest client does."""
        return {name: _median(_ranked(votes)).view(self._shapes[name]) for name, votes in self._votes()}

    def clipped_mean(self) -> State:
        """The mean, once each vote is within three typical distances of the median.

        Where clients' data differ, the median alone fits the odd ones badly. No value passes the second
        most extreme vote, so one client cannot take it outside the range of the others.
        """
        return {name: _clipped_mean(votes).view(self._shapes[name]) for name, votes in self._votes()}

    def _votes(self) -> Iterator[tuple[str, Tensor]]:
        """Each buffer's, a client a row."""
        block = torch.from_numpy(np.asarray(self._values).reshape(self._count, -1))
        parts = block.split([shape.numel() for shape in self._shapes.values()], dim=1)
        return zip(self._shapes, parts, strict=True)


def _ranked(votes: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(votes.numpy(), axis=0))


def _median(ranked: Tensor) -> Tensor:
    """Of several medians, the one nearest to no change."""
    low, high = ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2]
    return torch.zeros_like(low).clamp(low, high)


def _clipped_mean(votes: Tensor) -> Tensor:
    ranked = _ranked(votes)
    median = _median(ranked)
    if len(votes) < 3:
        return median
    offsets = (votes - median).nan_to_num()
    distances = torch.linalg.vector_norm(offsets, dim=1)
    kept = (AUTO_UPDATE_MULTIPLE * distances.median() / distances).nan_to_num(0).clamp(max=1)
    return (median + kept / len(votes) @ offsets).clamp(ranked[1], ranked[-2])
