"""The base of rules that need all of a round's updates at once, so that memory grows with the clients."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache, partial

from fedwitness.server.rules.base import Step, Update, groups_of
from fedwitness.server.rules.buffers import BufferVotes
from fedwitness.tensors import norm


class Holding(ABC):
    """Keeps a round's updates, and combines them at its end."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._updates: list[Update] = []
        self._buffers = BufferVotes("median")

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self._buffers.add(update)

    def finish(self) -> Step | None:
        if (step := self.combine(self._updates) if self._updates else None) is None:
            return None
        influences = cache(partial(self._influences, step))
        return replace(
            step,
            buffers=self._buffers.result(),
            influence=lambda client: influences()[client],
            buffer_influence=self._buffers.influences,
        )

    @abstractmethod
    def combine(self, updates: list[Update]) -> Step | None:
        """The step of the parameters. It must keep no state, since it is also tried on parts of the round."""

    def _influences(self, step: Step) -> dict[str, float]:
        influences: dict[str, float] = {}
        for group in groups_of([update.client for update in self._updates]):
            others = [update for update in self._updates if update.client not in group]
            without = self.combine(others) if others else None
            distance = norm(t - without.parameters[n] if without else t for n, t in step.parameters.items())
            influences |= dict.fromkeys(group, distance)
        return influences
