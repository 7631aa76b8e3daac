"""The strategy for Flower's classic API."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from flwr.app import Array, ArrayRecord
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, FedAvgM, FedOpt, Strategy
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.flower._internals import SType
from fedwitness.records import from_record, to_record
from fedwitness.server.budget import is_exhausted
from fedwitness.server.rounds import Round, TrainingRound
from fedwitness.server.rules.base import Update
from fedwitness.server.screening import BadReply
from fedwitness.server.witness import Names, SettingsLike, Witness, conforming
from fedwitness.tensors import State

Instruction = TypeVar("Instruction", FitIns, EvaluateIns)
Metrics = dict[str, Scalar]
Failure = tuple[ClientProxy, FitRes | EvaluateRes] | BaseException


class ClassicWitnessStrategy(Strategy):
    """`WitnessStrategy` for strategies with `configure_fit`. Flower holds all of a round's copies."""

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        input_shape: Sequence[int],
        run: str | Path,
        *,
        settings: SettingsLike = None,
        names: Names = None,
    ) -> None:
        self.strategy = strategy
        self._witness = Witness(model, input_shape, run, settings, names, self._averages)
        self._issuer = self._witness.issuer
        self._results: dict[str, tuple[ClientProxy, FitRes]] = {}
        self._inner_metrics: Metrics = {}
        self._evaluated: dict[int, tuple[float, Metrics] | None] = {}

    def close(self) -> None:
        """Let go of the run folder."""
        self._issuer.run.close()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Never left to a client, who would then hold an unmarked model."""
        return self.strategy.initialize_parameters(client_manager) or _parameters(self._issuer.reference)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        if server_round not in self._evaluated:
            self._evaluated = {server_round: self.strategy.evaluate(server_round, parameters)}
        return self._evaluated[server_round]

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if is_exhausted(self._issuer.run):
            return []
        parameters = self._adopt(parameters)
        # These two would go on from their own output, without our clipping and noise.
        if isinstance(self.strategy, FedOpt):
            self.strategy.current_weights = [tensor.numpy() for tensor in _tensors(parameters)]
        if isinstance(self.strategy, FedAvgM):
            self.strategy.initial_parameters = parameters
        self._results, self._inner_metrics = {}, {}
        rule = self._witness.rule(self.strategy, partial(self._delegate, server_round))
        self._training = TrainingRound(self._issuer, server_round, rule)
        plain = self.strategy.configure_fit(server_round, parameters, client_manager)
        return self._marked(plain, parameters, self._training)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        round, names = self._training, list(self._issuer.reference)
        for proxy, result in results:
            if not round.is_outstanding(client := self._name(proxy)):
                continue
            try:
                if len(result.parameters.tensors) != len(names):
                    raise BadReply(
                        f"the reply holds {len(result.parameters.tensors)} tensors, not {len(names)}"
                    )
                round.accept(
                    client, dict(zip(names, _tensors(result.parameters), strict=True)), result.num_examples
                )
            except (BadReply, ValueError) as reason:
                round.drop(client, str(reason))
                continue
            self._results[client] = proxy, result
        self._drop_failed(round, failures)
        state = round.finish(partial(self._score, server_round), last=self._witness.is_last(server_round))
        if state is None:
            return None, {}
        if self._averages and (summarise := cast(FedAvg, self.strategy).fit_metrics_aggregation_fn):
            kept = {client: result for client, (_, result) in self._results.items()}
            if usual := conforming({client: result.metrics for client, result in kept.items()}):
                self._inner_metrics = summarise([(kept[c].num_examples, kept[c].metrics) for c in usual])
        return _parameters(state), self._inner_metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        parameters = self._adopt(parameters)
        self._evaluation = Round(self._issuer, server_round, "evaluate")
        plain = self.strategy.configure_evaluate(server_round, parameters, client_manager)
        return self._marked(plain, parameters, self._evaluation)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        round, kept = self._evaluation, {}
        for proxy, result in results:
            if not round.is_outstanding(client := self._name(proxy)):
                continue
            try:
                metrics = {**result.metrics, "loss": result.loss}
                self._witness.accept_evaluation(round, client, result.num_examples, metrics)
                kept[client] = proxy, result
            except BadReply as reason:
                round.drop(client, str(reason))
        self._drop_failed(round, failures)
        usual = conforming({client: res.metrics for client, (_, res) in kept.items()})
        return self.strategy.aggregate_evaluate(server_round, [kept[client] for client in usual], failures)

    @property
    def _averages(self) -> bool:
        return type(self.strategy).aggregate_fit is FedAvg.aggregate_fit

    def _delegate(self, server_round: int, rebased: list[tuple[Update, State]]) -> State | None:
        results = []
        for update, state in rebased:
            proxy, result = self._results[update.client]
            results.append(
                (proxy, replace(result, parameters=_parameters(state), num_examples=int(update.weight)))
            )
        parameters, self._inner_metrics = self.strategy.aggregate_fit(server_round, results, [])
        return None if parameters is None else self._witness.named(_tensors(parameters))

    def _adopt(self, parameters: Parameters) -> Parameters:
        self._witness.adopt(self._witness.named(_tensors(parameters)))
        return _parameters(self._issuer.reference)

    def _name(self, proxy: ClientProxy) -> str:
        if not proxy.cid.isdecimal():
            return f"node-{proxy.cid}"
        return self._witness.name_of(int(proxy.cid), getattr(proxy, "grid", None))

    def _drop_failed(self, round: Round, failures: Sequence[Failure]) -> None:
        """Flower does not say whose an exception is, so each silent client's entry lists them all."""
        for failure in failures:
            if isinstance(failure, tuple) and round.is_outstanding(client := self._name(failure[0])):
                round.drop(client, f"status {failure[1].status.code.name}: {failure[1].status.message}")
        if errors := sorted({str(failure) for failure in failures if not isinstance(failure, tuple)}):
            for client in filter(round.is_outstanding, self._addressed):
                round.drop(client, f"no reply; among this round's failures: {' | '.join(errors)}")
        round.drop_unanswered()

    def _marked(
        self, plain: list[tuple[ClientProxy, Instruction]], parameters: Parameters, round: Round
    ) -> list[tuple[ClientProxy, Instruction]]:
        marked = []
        for proxy, instruction in plain:
            if not round.claim(client := self._name(proxy)):
                raise InputError(f'Two nodes or messages of one round share the name "{client}".')
            if instruction.parameters.tensors != parameters.tensors:
                raise InputError(
                    f"{type(self.strategy).__name__} sends parameters other than the global model, so it "
                    "cannot be wrapped."
                )
            marked.append((proxy, replace(instruction, parameters=_parameters(round.copy_for(client)))))
        self._addressed = [self._name(proxy) for proxy, _ in marked]
        return marked

    def _score(self, server_round: int, state: State) -> float | None:
        result = self.evaluate(server_round, _parameters(state))
        accuracy = result[1].get("accuracy") if result else None
        return accuracy if isinstance(accuracy, float) and 0 <= accuracy <= 1 else None


def _parameters(state: State) -> Parameters:
    return Parameters([array.data for array in to_record(state).values()], SType.NUMPY)


def _tensors(parameters: Parameters) -> list[Tensor]:
    record = ArrayRecord(
        {str(i): Array("", (), SType.NUMPY, data) for i, data in enumerate(parameters.tensors)}
    )
    return list(from_record(record).values())
