"""The base of rules that need all of a round's updates at once, so that memory grows with the clients."""

from abc import ABC, abstractmethod
from dataclasses import replace

from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.buffers import BufferVotes


class Holding(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._updates: list[Update] = []
        self._buffers = BufferVotes()

    def add(self, update: Update) -> None:
        self._updates.append(update)
        self._buffers.add(update.buffers)

    def finish(self) -> Step | None:
        step = self.combine(self._updates) if self._updates else None
        return step and replace(step, buffers=self._buffers.median())

    @abstractmethod
    def combine(self, updates: list[Update]) -> Step | None:
        """The step of the parameters. The buffers take their median."""
