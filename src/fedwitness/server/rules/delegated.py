"""Hands the aggregation of the parameters to another Flower strategy."""

from collections.abc import Callable

from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.holding import Holding
from fedwitness.tensors import State


class Delegated(Holding):
    """The strategy sees each reply as if its client had been sent the unmarked model, and had clipped.

    It never moves the buffers: a server optimiser would drive a running variance negative, and turn
    counters into floats.
    """

    def __init__(
        self, name: str, reference: State, aggregate: Callable[[list[tuple[Update, State]]], State | None]
    ) -> None:
        super().__init__(name)
        self._reference, self._aggregate = reference, aggregate

    def combine(self, updates: list[Update]) -> Step | None:
        reference = self._reference
        rebased = [
            (update, reference | {name: reference[name] + step for name, step in update.parameters.items()})
            for update in updates
        ]
        result = self._aggregate(rebased)
        if result is None:
            return None
        names = updates[0].parameters
        return Step({name: (result[name] - reference[name]).to(reference[name].dtype) for name in names}, {})
