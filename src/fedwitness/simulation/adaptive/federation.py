"""Rounds in which the attackers answer last, and from the simulator's own process."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from flwr.app import ArrayRecord, MetricRecord, RecordDict

from fedwitness.flower.records import from_record, to_record
from fedwitness.server.engine import Engine
from fedwitness.server.federation import Federation
from fedwitness.server.issuer import Issuer
from fedwitness.server.rounds import Round
from fedwitness.simulation.adaptive.coalition import Coalition, Reply
from fedwitness.tensors import State


class TappedEngine(Engine):
    """An engine that, while `watching`, keeps each accepted reply with the copy that it answers."""

    def __init__(self, issuer: Issuer) -> None:
        super().__init__(issuer)
        self.watch(False)

    def watch(self, watching: bool) -> None:
        self.watching = watching
        self.replies: dict[str, Reply] = {}
        self._copies: dict[str, State] = {}

    def copy_for(self, client: str) -> ArrayRecord:
        copy = super().copy_for(client)
        if self.watching:
            self._copies[client] = from_record(copy)
        return copy

    def accept(self, client: str, arrays: ArrayRecord, examples: object, counted: bool = True) -> None:
        super().accept(client, ArrayRecord(dict(arrays)), examples, counted)
        if self.watching and isinstance(examples, int):
            self.replies[client] = Reply(self._copies[client], from_record(arrays), examples)


@dataclass(kw_only=True)
class WatchedFederation(Federation):
    """Runs the attackers in this process: they may share a trigger or watch the others.

    Their copies are marked and recorded, and their replies screened, like anyone's.
    """

    coalition: Coalition

    def _new_engine(self) -> Engine:
        self._tap = TappedEngine(self.issuer)
        return self._tap

    def _replies(self, round: Round) -> Iterator[tuple[str, RecordDict]]:
        assert self.adversary
        chosen, training = self._sample(round.number), round.stage == "train"
        attackers = [
            name for name in chosen.values() if training and self.adversary.strikes(name, round.number)
        ]
        for name in chosen.values():  # in the order of any other run, and before the first copy is marked
            self.issuer.run.enrol(name)
        self._tap.watch(bool(attackers) and self.coalition.watches)
        yield from self._send(round, {node: name for node, name in chosen.items() if name not in attackers})
        honest = self._tap.replies
        self._tap.watch(False)
        if not attackers:
            return
        for name in attackers:
            self.engine.claim(name)
        copies = {name: from_record(self.engine.copy_for(name)) for name in attackers}
        started = time.perf_counter()
        replies = self.coalition.strike(round.number, copies, honest)
        if noise := self.engine.training.noise:
            noise.expose(self.coalition.exposed)
        seconds = (time.perf_counter() - started) / len(attackers)
        for name, reply in replies.items():
            metrics = MetricRecord({"num-examples": reply.examples, "train-seconds": seconds})
            yield name, RecordDict({"arrays": to_record(reply.trained), "metrics": metrics})
