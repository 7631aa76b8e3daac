"""BatchNorm's running statistics, which no fixed bound can protect: their scale is the data's."""

from array import array
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedwitness.defences.clipping import AUTO_UPDATE_MULTIPLE
from fedwitness.server.rules.base import Update, groups_of
from fedwitness.tensors import State

Combine = Literal["median", "clipped mean", "mean"]


class BufferVotes:
    """A round's changes to the buffers, with one vote a client, and how to combine them.

    - "median": even half of the clients cannot move a value further than an honest client does.
    - "clipped mean": the mean, once each vote is within three typical distances of the median. Where clients'
      data differ, the median alone fits the odd ones badly. No value passes the second most extreme vote, so
      one client cannot take it outside the range of the others.
    - "mean": weighted, as in Flower.
    """

    def __init__(self, combine: Combine) -> None:
        self._combine = combine
        self._shapes: dict[str, torch.Size] = {}
        # One block. Small tensors kept from every reply would stop malloc from reusing the gaps between them.
        self._values = array("d")
        self._weights: dict[str, float] = {}

    def add(self, update: Update) -> None:
        self._shapes = self._shapes or {name: change.shape for name, change in update.buffers.items()}
        for name in self._shapes:
            self._values.frombytes(update.buffers[name].double().numpy().tobytes())
        self._weights[update.client] = update.weight

    def result(self) -> State:
        return self._named(self._combined(self._block(), self._shares())) if self._shapes else {}

    def influences(self) -> Iterator[tuple[list[str], State]]:
        """Groups of clients, each with the change in the result that it makes."""
        votes, shares, clients = self._block(), self._shares(), list(self._weights)
        whole = self._combined(votes, shares)
        for group in groups_of(clients):
            others = [at for at, client in enumerate(clients) if client not in group]
            yield (
                group,
                self._named(whole - self._combined(votes[others], shares[others]) if others else whole),
            )

    def terms(self) -> Iterator[tuple[list[str], State]]:
        """Each client with its term in the weighted mean."""
        for client, term in zip(self._weights, self._shares()[:, None] * self._block(), strict=True):
            yield [client], self._named(term)

    def _block(self) -> Tensor:
        """A client a row."""
        return torch.from_numpy(np.array(self._values).reshape(len(self._weights), -1))

    def _shares(self) -> Tensor:
        return torch.tensor([*self._weights.values()], dtype=torch.float64) / sum(self._weights.values())

    def _combined(self, votes: Tensor, shares: Tensor) -> Tensor:
        if self._combine == "mean":
            return shares / shares.sum() @ votes
        if self._combine == "median":
            return _median(_ranked(votes))
        return torch.cat([_clipped_mean(each) for each in self._split(votes)])

    def _split(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split([shape.numel() for shape in self._shapes.values()], dim=-1)

    def _named(self, values: Tensor) -> State:
        parts = zip(self._shapes.items(), self._split(values), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}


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
