"""The strategy for Flower's Message API."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, FedAvgM, Result, Strategy
from torch import nn

from fedwitness.certify.ballots import CHOSEN, SIGNS
from fedwitness.errors import InputError
from fedwitness.flower._internals import make_message
from fedwitness.records import from_record, to_record
from fedwitness.server.budget import is_exhausted
from fedwitness.server.exchange import SendRecord, metrics_in, tensors_in, window_for
from fedwitness.server.grids import WindowedGrid, weightless
from fedwitness.server.rounds import Round, TrainingRound
from fedwitness.server.rules.base import Update
from fedwitness.server.screening import BadReply
from fedwitness.server.witness import Names, SettingsLike, Witness, conforming
from fedwitness.tensors import State, size_in_bytes

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class WitnessStrategy(Strategy):
    """Wraps a Flower strategy so that every client gets its own marked, recorded copy.

    `model` gives the architecture, and `input_shape` the shape of one input. `run` is a new folder for
    the evidence. `settings` is a TOML file or its tables. `names` maps node ids to the names that
    verdicts use. `window` limits how many copies `start` has out at once.
    """

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        input_shape: Sequence[int],
        run: str | Path,
        *,
        settings: SettingsLike = None,
        names: Names = None,
        window: int | None = None,
    ) -> None:
        self.strategy = strategy
        self._witness = Witness(model, input_shape, run, settings, names, self._averages)
        self._issuer = self._witness.issuer
        self._window = window or window_for(size_in_bytes(self._issuer.reference))
        self._weight_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._keys = {name: name for name in self._issuer.reference}  # the caller's key for each tensor
        self._replies: dict[str, Message] = {}
        self._inner_metrics: MetricRecord | None = None
        # Known only inside `start`.
        self._last_round: int | None = None
        self._evaluate: Evaluate | None = None
        self._out_of_budget = False

    def close(self) -> None:
        """Let go of the run folder. `start` does so when it ends."""
        self._issuer.run.close()

    def summary(self) -> None:
        self.strategy.summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
    ) -> Result:
        """Flower's own loop, with copies marked, sent and taken back a few at a time."""
        results: dict[int, MetricRecord | None] = {}

        def evaluate_once(number: int, arrays: ArrayRecord) -> MetricRecord | None:
            if evaluate_fn and number not in results:
                results[number] = evaluate_fn(number, arrays)
            return results.get(number)

        self._last_round, self._evaluate = num_rounds, evaluate_fn and evaluate_once
        windowed = cast(Grid, WindowedGrid(grid, self._window))
        try:
            return super().start(
                windowed, initial_arrays, num_rounds, timeout, train_config, evaluate_config, self._evaluate
            )
        finally:
            self.close()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._out_of_budget = self._out_of_budget or is_exhausted(self._issuer.run)
        if self._out_of_budget:
            return []
        arrays = self._adopt(arrays)
        if isinstance(self.strategy, FedAvgM):
            self.strategy.current_arrays = arrays  # it would go on from its own output, without our clipping
        self._replies, self._inner_metrics = {}, None
        rule = self._witness.rule(self.strategy, partial(self._delegate, server_round))
        self._training = TrainingRound(self._issuer, server_round, rule)
        self._train_record = SendRecord(self._training)
        config = ConfigRecord({**config, **self._training.request})
        plain = self.strategy.configure_train(server_round, arrays, config, weightless(grid))
        return self._marked(plain, arrays, self._training, self._train_record, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._out_of_budget:
            return None, None
        round = self._training
        names = {key: name for name, key in self._keys.items()} | {CHOSEN: CHOSEN, SIGNS: SIGNS}
        for client, reply in self._train_record.attribute(replies):
            try:
                metrics, tensors = metrics_in(reply.content), tensors_in(reply.content)
                if stray := tensors.keys() - names.keys():
                    raise BadReply(f"tensor {min(stray)!r:.80} is not part of the model")
                round.accept(client, {names[k]: t for k, t in tensors.items()}, metrics.get(self._weight_key))
            except BadReply as reason:
                round.drop(client, str(reason))
                continue
            self._replies[client] = _without_arrays(reply)
        last = server_round == self._last_round if self._last_round else self._witness.is_last(server_round)
        state = round.finish(partial(self._score, server_round), last=last)
        if state is None:
            return None, None
        if self._averages and (contents := [reply.content for reply in self._conforming(self._replies)]):
            self._inner_metrics = cast(FedAvg, self.strategy).train_metrics_aggr_fn(
                contents, self._weight_key
            )
        return self._record(state), self._inner_metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        arrays = self._adopt(arrays)
        self._evaluation = Round(self._issuer, server_round, "evaluate")
        self._evaluate_record = SendRecord(self._evaluation)
        plain = self.strategy.configure_evaluate(server_round, arrays, config, weightless(grid))
        return self._marked(plain, arrays, self._evaluation, self._evaluate_record, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        round, kept = self._evaluation, {}
        for client, reply in self._evaluate_record.attribute(replies):
            try:
                metrics = metrics_in(reply.content)
                self._witness.accept_evaluation(round, client, metrics.get(self._weight_key), metrics)
                kept[client] = _without_arrays(reply)
            except BadReply as reason:
                round.drop(client, str(reason))
        round.drop_unanswered()
        return self.strategy.aggregate_evaluate(server_round, self._conforming(kept))

    @property
    def _averages(self) -> bool:
        """Whether the wrapped strategy aggregates as FedAvg does, which we can do a reply at a time."""
        return type(self.strategy).aggregate_train is FedAvg.aggregate_train

    def _delegate(self, server_round: int, rebased: list[tuple[Update, State]]) -> State | None:
        usual = self._conforming(self._replies)
        replies = []
        for update, state in rebased:
            reply = self._replies[update.client]
            source = reply if any(reply is each for each in usual) else next(iter(usual), None)
            metrics = MetricRecord(dict(metrics_in(source.content)) if source else {})
            metrics[self._weight_key] = update.weight
            content = RecordDict({"arrays": self._record(state), "metrics": metrics})
            replies.append(make_message(reply.metadata, content))
        arrays, self._inner_metrics = self.strategy.aggregate_train(server_round, replies)
        if arrays is None:
            return None
        tensors = from_record(arrays)
        return {name: tensors[key] for name, key in self._keys.items()}

    def _adopt(self, arrays: ArrayRecord) -> ArrayRecord:
        tensors, names = from_record(arrays), list(self._issuer.reference)
        keys = names if set(tensors) == set(names) else list(tensors)
        self._witness.adopt(self._witness.named([tensors[key] for key in keys]))
        self._keys = dict(zip(names, keys, strict=True))
        return self._record(self._issuer.reference)

    def _record(self, state: State) -> ArrayRecord:
        return to_record({key: state[name] for name, key in self._keys.items()})

    def _marked(
        self, plain: Iterable[Message], arrays: ArrayRecord, round: Round, record: SendRecord, grid: Grid
    ) -> Iterable[Message]:
        def messages() -> Iterator[Message]:
            for message in plain:
                about, content = message.metadata, message.content
                client = self._witness.name_of(about.dst_node_id, grid)
                if not round.claim(client):
                    raise InputError(f'Two nodes or messages of one round share the name "{client}".')
                records = list(content.array_records.items())
                if len(records) != 1 or not _same(records[0][1], arrays):
                    raise InputError(
                        f"{type(self.strategy).__name__} sends arrays other than the global model. They "
                        "would leave unmarked, so it cannot be wrapped."
                    )
                marked = RecordDict({**content, records[0][0]: self._record(round.copy_for(client))})
                yield record.note(
                    client,
                    Message(
                        marked, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=about.group_id
                    ),
                )

        # Flower's own grids need a list.
        return messages() if isinstance(grid, WindowedGrid) else list(messages())

    def _score(self, server_round: int, state: State) -> float | None:
        metrics = self._evaluate and self._evaluate(server_round, self._record(state))
        accuracy = metrics.get("accuracy") if metrics else None
        return accuracy if isinstance(accuracy, float) and 0 <= accuracy <= 1 else None

    @staticmethod
    def _conforming(replies: dict[str, Message]) -> list[Message]:
        usual = conforming({client: metrics_in(reply.content) for client, reply in replies.items()})
        return [replies[client] for client in usual]


def _same(first: ArrayRecord, second: ArrayRecord) -> bool:
    return first is second or [(k, a.data) for k, a in first.items()] == [
        (k, a.data) for k, a in second.items()
    ]


def _without_arrays(reply: Message) -> Message:
    content = RecordDict({"metrics": metrics_in(reply.content)})
    return make_message(reply.metadata, content)
