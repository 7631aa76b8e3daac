"""Hands the aggregation of the parameters to another Flower strategy."""

from collections.abc import Callable

import torch

from fedwitness.server.rules.base import Step, Update
from fedwitness.tensors import State


class Delegated:
    """The strategy sees each reply as if its client had been sent the unmarked model, and had clipped.

    It never moves the buffers: a server optimiser would drive a running variance negative, and turn
    counters into floats. They take the median of the replies, which no single client controls.
    """

    def __init__(
        self, name: str, reference: State, aggregate: Callable[[list[tuple[Update, State]]], State | None]
    ) -> None:
        self.name, self._reference, self._aggregate = name, reference, aggregate
        self._updates: list[Update] = []

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def finish(self) -> Step | None:
        if not self._updates:
            return None
        reference, first = self._reference, self._updates[0]
        rebased = [
            (update, reference | {name: reference[name] + step for name, step in update.parameters.items()})
            for update in self._updates
        ]
        result = self._aggregate(rebased)
        if result is None:
            return None
        parameters = {
            name: (result[name] - reference[name]).to(reference[name].dtype) for name in first.parameters
        }
        return Step(parameters, median_buffers(self._updates))


def median_buffers(updates: list[Update]) -> State:
    return {
        name: torch.stack([u.buffers[name] for u in updates]).quantile(0.5, 0) for name in updates[0].buffers
    }
