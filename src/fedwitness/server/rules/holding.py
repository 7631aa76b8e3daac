"""Rules that need all of a round's updates at once, so that memory grows with the clients."""

from dataclasses import replace
from functools import cache, partial

from fedwitness.server.rule_round import Combine, RuleRound
from fedwitness.server.rules.base import Step, Update, groups_of
from fedwitness.server.rules.buffers import BufferVotes
from fedwitness.tensors import State, norm


class Holding:
    """Keeps a round's updates, and combines them at its end.

    `combine` must keep no state: a client's influence is found by running it again without that client.
    """

    def __init__(self, name: str, combine: Combine) -> None:
        self.name, self._combine = name, combine
        self._updates: list[Update] = []
        self._buffers = BufferVotes("median")

    def add(self, update: Update) -> None:
        self._updates.append(replace(update, parameters=dict(update.parameters)))
        self._buffers.add(update)

    def finish(self) -> Step | None:
        if (step := self._step() if self._updates else None) is None:
            return None
        return replace(step, buffers=self._buffers.result(), buffer_influence=self._buffers.influences)

    def _step(self) -> Step | None:
        if (parameters := self._combine(round := RuleRound(self._updates))) is None:
            return None
        influences = cache(partial(self._influences, parameters))
        return Step(parameters, {}, round.shares, influence=lambda client: influences()[client])

    def _influences(self, step: State) -> dict[str, float]:
        influences: dict[str, float] = {}
        for group in groups_of([update.client for update in self._updates]):
            influences |= dict.fromkeys(group, self._distance(step, group))
        return influences

    def _distance(self, step: State, group: list[str]) -> float:
        """How far the step is from what `combine` makes of the round without these clients."""
        others = [update for update in self._updates if update.client not in group]
        without = self._combine(RuleRound(others)) if others else None
        return norm(tensor - without[name] if without else tensor for name, tensor in step.items())
