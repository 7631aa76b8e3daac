"""Our own apps on the round engine: whom to draw, what to ask of them, and when to stop."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from torch import nn

from fedwitness.data import Dataset
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.evaluations import EXAMPLES
from fedwitness.evidence.model_code import code_digest
from fedwitness.flower.records import RELEASE
from fedwitness.models import accuracy
from fedwitness.models.plain import load_state
from fedwitness.models.running import borrowed
from fedwitness.secure.messages import text_in
from fedwitness.server.budget import expected_clients, is_exhausted, secretly_sampled
from fedwitness.server.engine import Engine
from fedwitness.server.exchange import arrays_in, exchange, metrics_in, window_for
from fedwitness.server.issuer import Issuer
from fedwitness.server.rounds import Round
from fedwitness.server.rules.table import rule_for
from fedwitness.server.screening import BadReply, screen_examples
from fedwitness.server.secure_sums import Line
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings
from fedwitness.tensors import State, size_in_bytes

MESSAGE_TYPES = {"train": MessageType.TRAIN, "evaluate": MessageType.EVALUATE, "release": RELEASE}


class Adversary(Protocol):
    """A simulated attack. Its clients are drawn in every round in which they strike."""

    def strikes(self, client: str, round: int) -> bool: ...

    def success(self, model: nn.Module) -> float | None: ...


@dataclass
class Federation:
    """Runs the built-in loop's rounds on a grid."""

    issuer: Issuer
    settings: Settings
    grid: Grid
    connected: Callable[[], Mapping[int, str]]  # each node's client name, by node id
    test_data: Dataset | None = None
    timeout: float | None = None
    window: int | None = None
    adversary: Adversary | None = None
    sleep: Callable[[float], None] = field(default=time.sleep, kw_only=True)  # while replies are awaited

    def __post_init__(self) -> None:
        self.engine, training = self._new_engine(), self.settings.training.model_dump(mode="json")
        self.engine.programs.describe(code_digest(self.settings.model), training)

    def rounds(self) -> Iterator[Checkpoint]:
        """Run the rounds that the ledger does not have yet."""
        for number in range(self.issuer.run.latest.round + 1, self.settings.rounds + 1):
            if is_exhausted(self.issuer.run):
                return
            self.train(number)
            if self.issuer.run.latest.round < number:
                continue
            yield self.issuer.run.latest
            if self.settings.clients.evaluate:
                self.evaluate(number)

    def train(self, number: int) -> None:
        """Run one training round, and raise InputError if it gives no update.

        A secure sum that is lost costs only its round, unless the run then ends untrained.
        """
        round = self.engine.begin_training(number, rule_for(self.issuer, self.test_data))
        secure = self.engine.secure
        for client, content in self._replies(round):
            if epsilon := self._epsilon_of(client):
                round.epsilons[client] = epsilon
            with self.engine.screening(client):
                if secure:
                    secure.offer(client, text_in(content))
                    continue
                metrics = metrics_in(content)
                self.engine.accept(client, arrays_in(content), metrics.get("num-examples"))
                seconds = metrics.get("train-seconds")
                if isinstance(seconds, float) and 0 <= seconds <= round.costs.seconds:
                    round.costs.clients[client]["training"] += seconds
        self._require_quorum(round)
        if secure:
            line = Line(self.grid, self.engine.nodes, number, self.timeout, self._window, self.sleep)
            secure.sum_up(line, partial(self._require_quorum, round))
        is_last = number == self.settings.rounds
        goes_on = secure and secure.had_offers and (self.issuer.run.latest.round or not is_last)
        if round.finish(partial(self._score, round), last=is_last) is None and not goes_on:
            example = next((f" {client}: {reason}" for client, reason in round.dropped.items()), "")
            raise InputError(
                f"Round {number} gave no usable update, so the run stops at its last model.{example}"
            )

    def evaluate(self, number: int) -> None:
        """Have the clients score their own marked copies of the new model."""
        round = self.engine.begin(number, "evaluate")
        for client, content in self._replies(round):
            with self.engine.screening(client):
                metrics, most = metrics_in(content), self.settings.aggregation.max_examples
                examples, score = screen_examples(metrics.get("num-examples"), most), metrics.get("accuracy")
                if not isinstance(score, int | float) or not 0 <= score <= 1:
                    raise BadReply(f"the accuracy {score!r:.40} is not a number from 0 to 1")
                round.settle(client)
                round.scores[client] = {"accuracy": score, EXAMPLES: examples}
        self.engine.finish_evaluation()

    def _new_engine(self) -> Engine:
        return Engine(self.issuer)

    def _epsilon_of(self, client: str) -> float | None:
        """Give the budget under which the client made its latest reply, if any."""
        return self.settings.site_privacy.epsilon if self.settings.site_privacy else None

    def _require_quorum(self, round: Round) -> None:
        """Raise if too few of the round's clients are left. In a simulation, one will do."""

    @property
    def _window(self) -> int:
        return self.window or window_for(size_in_bytes(self.issuer.reference))

    def _replies(self, round: Round) -> Iterator[tuple[str, RecordDict]]:
        return self._send(round, self._sample(round.number))

    def _send(self, round: Round, chosen: Mapping[int, str]) -> Iterator[tuple[str, RecordDict]]:
        for name in chosen.values():
            self.issuer.run.enrol(name)

        def messages() -> Iterator[Message]:
            for node, client in chosen.items():
                content, kind = RecordDict({"config": self._config(round)}), MESSAGE_TYPES[round.stage]
                plain = Message(content, node, kind, ttl=self.timeout, group_id=str(round.number))
                yield self.engine.send(client, plain, "arrays")

        for reply in exchange(self.grid, messages(), self.timeout, self._window, self.sleep):
            if (client := self.engine.receive(reply)) and client not in round.dropped:
                yield client, reply.content

    def _config(self, round: Round) -> ConfigRecord:
        # A private site spreads its budget over the rounds in which it can expect to train.
        share = min(1, expected_clients(self.settings) / len(self.settings.clients.members))
        left = 1 + math.ceil(share * max(0, self.settings.rounds - round.number))
        return ConfigRecord({"server-round": round.number, "rounds-left": left})

    def _sample(self, number: int) -> dict[int, str]:
        """Fixed by the seed, the round and the names, so that a resumed round draws the same clients."""
        nodes = secretly_sampled(self.issuer.run, self.connected())

        def lot(node: int) -> bytes:
            if self.adversary and self.adversary.strikes(nodes[node], number):
                return b""
            return hashlib.sha256(f"{self.settings.seed}/{number}/{nodes[node]}".encode()).digest()

        drawn = sorted(nodes, key=lot)[: self.settings.clients.per_round]
        return {node: nodes[node] for node in sorted(drawn, key=lambda n: (len(nodes[n]), nodes[n]))}

    def _score(self, round: TrainingRound, state: State) -> float | None:
        if self.test_data is None or not len(self.test_data.y_test):
            return None
        model = borrowed(self.issuer.model)
        own = model.state_dict()
        load_state(model, {name: t.to(own[name]) for name, t in state.items()}, assign=True)  # with no copy
        if self.adversary and (success := self.adversary.success(model)) is not None:
            round.record_figure("attack_success", success)
        return accuracy(model, self.test_data.x_test, self.test_data.y_test)
