"""The wrapper for Flower's classic API."""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import RecordDict
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.common import parameters_to_ndarrays as to_ndarrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvgAndroid, FedAvgM, FedOpt, Strategy
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Stage
from fedwitness.flower._internals import calling_rounds, is_called_by_secagg
from fedwitness.models.discovery import discover
from fedwitness.models.sharing import usual_parts
from fedwitness.server.screening import BadReply
from fedwitness.tensors import State
from fedwitness.wrappers.memory import strategies_in
from fedwitness.wrappers.natures import has_own_code, nature_of
from fedwitness.wrappers.opening import SettingsLike, WrappedRun
from fedwitness.wrappers.parameters import Codec, OnDemand
from fedwitness.wrappers.views import GuardedGrid, StampingGrid
from fedwitness.wrappers.witness import Names, Witness

Metrics = dict[str, Scalar]
METHODS = {"train": "fit", "evaluate": "evaluate"}
SECURE = (
    "The app uses secure aggregation, such as SecAgg+, which cannot be wrapped. The server needs each reply "
    "to take that client's mark out of it, or the marks would settle in the global model. Use Flower's "
    "default workflow, without the clients' secure aggregation mod."
)


class ClassicWitnessStrategy(Strategy):
    """`WitnessStrategy` for strategies with `configure_fit`."""

    def __init__(
        self,
        strategy: Strategy,
        model: nn.Module,
        input_shape: Sequence[int] | None = None,
        run: str | Path | None = None,
        *,
        example: Any = None,
        classifier: bool | None = None,
        settings: SettingsLike = None,
        names: Names = None,
        resume: bool = False,
    ) -> None:
        self.strategy = strategy
        nature = nature_of(strategy)
        self._averages = nature.averages
        self._chooses = has_own_code(strategy, "configure_fit", "configure_evaluate")
        found = discover(model, input_shape, example, classifier)
        wrapped = WrappedRun(run, model, found, settings, self._averages)
        self._witness = Witness(strategy, nature, wrapped, names, resume)
        self._witness.announce(self._witness.last_round)
        raw = any(isinstance(each, FedAvgAndroid) for _, each in strategies_in(strategy))
        self._codec = Codec(
            lambda: [tuple(t.shape) for t in self._witness.engine.issuer.reference.values()], raw
        )
        self._scored: dict[int, tuple[float, Metrics] | None] = {}
        self._addressed: dict[str, tuple[ClientProxy, str]] = {}  # each proxy and its client's name, by cid
        self._turn = threading.Lock()  # Flower calls each client from a thread of its own
        self._fault: Exception | None = None
        self._manager: ClientManager | None = None

    def __getattr__(self, name: str) -> Any:
        """The wrapped strategy's own methods and attributes."""
        return getattr(object.__getattribute__(self, "strategy"), name)

    def close(self) -> None:
        """Let go of the run folder."""
        self._witness.close()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Never left to a client, who would then hold an unmarked model."""
        with self._witness.hook():
            self._guard(client_manager)
            if rounds := calling_rounds():
                self._witness.announce(rounds)
            with self._witness.apps_code():
                own = self.strategy.initialize_parameters(client_manager)
            if own and not self._witness.done:
                return own
            return self._parameters(self._witness.engine.issuer.reference)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        witness = self._witness
        with witness.hook():
            if server_round in self._scored:
                return self._scored.pop(server_round)
            result: tuple[float, Metrics] | None = witness.memory.result("central", server_round)
            if not witness.is_past(server_round):
                with witness.apps_code():
                    result = self.strategy.evaluate(server_round, parameters)
                witness.note_central(server_round, result, result and {"loss": result[0], **result[1]})
            return result

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        return self._configure("train", server_round, parameters, client_manager)

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, Metrics]:
        witness = self._witness
        with witness.hook():
            # A workflow that knows only the mean hands it over as every client's reply.
            given = {proxy.cid: id(each.parameters) for proxy, each in results if each.parameters.tensors}
            if len(given) > len({*given.values()}):
                raise InputError(SECURE)
            shown = self._as_shown(results, failures)
            witness.before_aggregating()
            with witness.apps_code():
                parameters, metrics = self.strategy.aggregate_fit(server_round, *shown)
            arrays = self._codec.arrays(parameters) if parameters else None
            state = witness.finish_training(arrays, metrics, partial(self._score, server_round))
            return self._parameters(state) if state else None, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self._configure("evaluate", server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, Metrics]:
        with self._witness.hook():
            shown = self._as_shown(results, failures)
            result: tuple[float | None, Metrics] = None, {}
            with self._witness.averaging_scores():
                result = self.strategy.aggregate_evaluate(server_round, *shown)
            self._witness.finish_evaluation(result)
            return result

    def _configure(
        self, stage: Stage, number: int, parameters: Parameters, manager: ClientManager
    ) -> list[tuple[ClientProxy, Any]]:
        witness, self._addressed = self._witness, {}
        with witness.hook():
            if is_called_by_secagg():
                raise InputError(SECURE)
            self._guard(manager)
            if witness.is_past(number, stage):
                return []
            arrays = witness.begin(number, stage, self._codec.arrays(parameters), shows=not self._averages)
            if arrays is None:
                return []
            model = self._codec.parameters(arrays)
            expected = list(model.tensors)
            # These two keep their own last output, which we have clipped and noised.
            if stage == "train" and isinstance(self.strategy, FedOpt):
                self.strategy.current_weights = to_ndarrays(model)
            if stage == "train" and isinstance(self.strategy, FedAvgM):
                self.strategy.initial_parameters = model
            with witness.apps_code():
                plain = getattr(self.strategy, f"configure_{METHODS[stage]}")(number, model, manager)
            told = {self._name(proxy): each.config for proxy, each in plain}
            witness.relays.passing(number, stage, told, self._chooses)
            return [self._marked(proxy, each, expected, METHODS[stage]) for proxy, each in plain]

    def _marked(
        self, proxy: ClientProxy, instruction: Any, model: list[bytes], method: str
    ) -> tuple[ClientProxy, Any]:
        """The copy is marked when it is first read, and a stand-in for the proxy takes the reply at once."""
        engine = self._witness.engine
        if not instruction.parameters.tensors and method == "evaluate":
            return proxy, instruction
        if list(instruction.parameters.tensors) != model:
            raise InputError(
                f"{type(self.strategy).__name__} sends parameters other than the global model. They would "
                "leave unmarked, so it cannot be wrapped."
            )
        engine.claim(client := self._name(proxy))
        self._addressed[proxy.cid] = proxy, client
        stand_in = copy.copy(proxy)
        setattr(stand_in, method, partial(self._call, client, proxy, method))
        marked = OnDemand(
            lambda: self._codec.parameters(engine.copy_for(client)).tensors, self._codec.tensor_type
        )
        return stand_in, replace(instruction, parameters=marked)

    def _call(self, client: str, proxy: Any, method: str, ins: Any, *arguments: Any, **options: Any) -> Any:
        with self._in_turn():
            marked = replace(ins, parameters=Parameters(ins.parameters.tensors, ins.parameters.tensor_type))
            ins.parameters.tensors = []  # Flower holds every instruction until the round ends
            if stamp := self._witness.engine.stamp(client):
                proxy = copy.copy(proxy)
                proxy.grid = StampingGrid(proxy.grid, stamp, partial(self._collect, client))
        try:
            result = getattr(proxy, method)(marked, *arguments, **options)
        except Exception as error:
            with self._in_turn():
                self._witness.engine.round.drop(client, str(error) or type(error).__name__)
            raise
        with self._in_turn():
            return self._screened(client, result)

    def _collect(self, client: str, reply: RecordDict) -> None:
        with self._in_turn():
            self._witness.engine.collect_receipts(client, reply)

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        with self._turn:
            try:
                yield
            except Exception as error:
                self._fault = error  # Flower takes it for the client's failure, so it is raised again later
                raise

    def _screened(self, client: str, result: Any) -> Any:
        """Accept or drop the client's result, if that is still to do, and give it without its arrays."""
        witness, engine = self._witness, self._witness.engine
        if client in engine.round.outstanding:
            with engine.screening(client):
                if result.status.code != Code.OK:
                    raise BadReply(f"status {result.status.code.name}: {result.status.message}")
                if isinstance(result, FitRes):
                    arrays = self._codec.reply(result.parameters, self._parts)
                    witness.accept_update(client, arrays, result.num_examples)
                else:
                    witness.accept_evaluation(
                        client, result.num_examples, {**result.metrics, "loss": result.loss}
                    )
        if isinstance(result, FitRes):
            return replace(result, parameters=Parameters([], result.parameters.tensor_type))
        return result

    def _parts(self) -> set[tuple[int, ...]]:
        """The places, among the arrays sent, of each part of a model that clients commonly send back."""
        issuer = self._witness.engine.issuer
        places = {name: at for at, name in enumerate(issuer.reference)}
        return {tuple(places[n] for n in part if n in places) for part in usual_parts(issuer.model)}

    def _as_shown(self, results: list[Any], failures: list[Any]) -> tuple[list[Any], list[Any]]:
        """The results and failures for the strategy. A dropped reply counts among the failures."""
        if fault := self._fault:
            self._fault = None
            raise fault
        round, accepted = self._witness.engine.round, {}
        shown, failed = list[Any](), list[Any]()
        for each in [*results, *failures]:
            if not isinstance(each, tuple):
                failed.append(each)
                continue
            self._witness.relays.hear(self._name(each[0]), round.stage, _said(each[1]))
            if each[0].cid in self._addressed:
                proxy, client = self._addressed.pop(each[0].cid)
                result = self._screened(client, each[1])
                if client not in round.dropped:
                    accepted[client] = proxy, result
                elif result.status.code != Code.OK:
                    failed.append((proxy, result))
                else:
                    failed.append(BadReply(f"fedwitness dropped the reply: {round.dropped[client]}"))
            elif isinstance(each[1], EvaluateRes):  # of a client that was sent no model
                (shown if each[1].status.code == Code.OK else failed).append(each)
        for client, reason in round.dropped.items():  # an exception, or our refusal, may quote the client
            self._witness.relays.hear(client, "failure", reason)
        claims = {client: result.num_examples for client, (_, result) in accepted.items()}
        for client, (arrays, weight) in self._witness.as_shown(claims).items():
            proxy, result = accepted[client]
            changes = {} if arrays is None else {"parameters": self._codec.waiting(arrays)}
            shown.append((proxy, replace(result, num_examples=weight, **changes)))
        return shown, failed

    def _guard(self, manager: ClientManager) -> None:
        """Keep the strategy from sending arrays through a proxy by itself, also one that registers later."""

        def guarded(proxy: Any) -> Any:
            if hasattr(proxy, "grid"):
                proxy.grid = GuardedGrid(
                    proxy.grid, lambda: self._witness.in_strategy, self._witness.tap(proxy.grid)
                )
            return proxy

        if manager is not self._manager:
            self._manager, register = manager, manager.register
            vars(manager)["register"] = lambda client: register(guarded(client))
            for proxy in list(manager.all().values()):
                guarded(proxy)

    def _name(self, proxy: ClientProxy) -> str:
        if not proxy.cid.isdecimal():
            return f"node-{proxy.cid}"
        return self._witness.name_of(int(proxy.cid), getattr(proxy, "grid", None))

    def _score(self, number: int, state: State) -> Metrics | None:
        """The app's central evaluation, ahead of its turn so that the checkpoint can hold the accuracy."""
        result = self._scored[number] = self.evaluate(number, self._parameters(state))
        return result[1] if result else None

    def _parameters(self, state: State) -> Parameters:
        return self._codec.parameters(self._witness.engine.as_arrays(state))


def _said(result: FitRes | EvaluateRes) -> list[Any]:
    """All that a result holds but its parameters."""
    return [result.status.message, result.num_examples, result.metrics, getattr(result, "loss", None)]
