"""The base of rules that need all of a round's updates at once, so that memory grows with the clients."""

from abc import ABC, abstractmethod
from dataclasses import replace

from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.buffers import median_buffers


class Holding(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._updates: list[Update] = []

    def add(self, update: Update) -> None:
        self._updates.append(update)

    def finish(self) -> Step | None:
        step = self.combine(self._updates) if self._updates else None
        return step and replace(step, buffers=median_buffers([update.buffers for update in self._updates]))

    @abstractmethod
    def combine(self, updates: list[Update]) -> Step | None:
        """The step of the parameters. The buffers take their median."""
