"""The classic API's instructions and results, translated to and from the engine's copies and updates."""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from flwr.app import Message, MessageType
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid

from fedwitness.errors import InputError
from fedwitness.flower._internals import SecAggSum
from fedwitness.flower.records import from_record
from fedwitness.models.sharing import usual_parts
from fedwitness.secure.messages import KEY
from fedwitness.secure.mod import CLASSIC_METRICS
from fedwitness.server.screening import BadReply
from fedwitness.server.summed_round import SecAggRound
from fedwitness.wrappers.parameters import Codec, OnDemand
from fedwitness.wrappers.summing import TIMEOUT
from fedwitness.wrappers.views import GuardedGrid
from fedwitness.wrappers.witness import Witness

Order = tuple[ClientProxy, Any]  # a proxy and its FitIns or EvaluateIns
METHODS = {"train": "fit", "evaluate": "evaluate"}
DROPPED = "fedwitness dropped the reply: {}"


class Proxies:
    """Stands in for a classic server's proxies, so that their messages pass through the engine.

    Flower's workflows read the instructions and never call a proxy. So a copy is marked when its instruction
    is first read, and a result that has not passed a stand-in is screened when the round is aggregated.
    """

    def __init__(self, witness: Witness, codec: Codec, chooses: bool) -> None:
        """`chooses` says that the app's own code picks the clients."""
        self._witness, self._codec, self._chooses = witness, codec, chooses
        self._addressed: dict[str, tuple[ClientProxy, str]] = {}  # each proxy and its client's name, by cid
        self._raised: dict[str, str] = {}  # the text of each client's exception, which the strategy gets
        self._turn = threading.Lock()  # Flower calls each client from a thread of its own
        self._fault: Exception | None = None
        self._manager: ClientManager | None = None

    def guard(self, manager: ClientManager) -> None:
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

    def outgoing(self, orders: list[Order], model: list[bytes]) -> list[Order]:
        """Give the strategy's orders with stand-ins for the proxies, and marked copies for the `model`."""
        round, self._addressed = self._witness.engine.round, {}
        if self._witness.engine.secure and orders:
            orders = self._admitted(orders)
        told = {self._name(proxy): instruction.config for proxy, instruction in orders}
        self._witness.relays.passing(round.number, round.stage, told, self._chooses)
        model = model[: len(self._witness.engine.keys)]
        riders = {tuple(each.parameters.tensors[len(model) :]) for _, each in orders}
        self._witness.riders.leaving(
            self._codec.arrays(Parameters(list(each), ""), range(len(model), len(model) + len(each)))
            for each in riders
        )
        return [self._marked(*order, model, METHODS[round.stage]) for order in orders]

    def _admitted(self, orders: list[Order]) -> list[Order]:
        """The orders to nodes that mask their updates."""
        if not all(hasattr(proxy, "grid") for proxy, _ in orders):
            raise InputError("aggregation.secure needs a ServerApp. It cannot run under start_server.")
        nodes = {self._name(proxy): (proxy.node_id, MessageType.TRAIN) for proxy, _ in orders}
        admitted = self._witness.summing.admit(self._witness.engine, vars(orders[0][0])["grid"], nodes)
        return [order for order in orders if self._name(order[0]) in admitted]

    def incoming(
        self, results: list[Any], failures: list[Any], made: SecAggSum | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Give the results and failures as the strategy is to see them. Dropped replies are failures.

        `made` is how Flower's SecAgg+ made the one mean that all results hold, if it did.
        """
        if fault := self._fault:
            self._fault = None
            raise fault
        round, accepted = self._witness.engine.round, {}
        shown, failed = list[Any](), list[Any]()
        if made and isinstance(round, SecAggRound):
            mean = from_record(self._codec.arrays(results[0][1].parameters)).values()
            counts = {self._name(proxy): result.num_examples for proxy, result in results}
            round.take_mean(dict(zip(round.issuer.reference, mean, strict=False)), counts, made)
        for each in [*results, *failures]:
            if not isinstance(each, tuple):
                failed.append(each)
                continue
            if not self._witness.engine.secure:
                self._witness.relays.hear(self._name(each[0]), round.stage, _said(each[1]))
            if each[0].cid in self._addressed:
                proxy, client = self._addressed.pop(each[0].cid)
                result = self._screened(client, each[1])
                if client not in round.dropped:
                    accepted[client] = proxy, result
                elif result.status.code != Code.OK and not self._witness.engine.secure:
                    failed.append((proxy, result))
                else:
                    failed.append(BadReply(DROPPED.format(round.dropped[client])))
            elif isinstance(each[1], EvaluateRes):  # of a client that was sent no model
                (shown if each[1].status.code == Code.OK else failed).append(each)
        if secure := self._witness.engine.secure:
            weights = self._witness.sum_up()
            metrics: dict[str, Any] = secure.means.get(CLASSIC_METRICS, {})
            failed += [BadReply(DROPPED.format(round.dropped[c])) for c in accepted if c not in weights]
            accepted = {
                client: (accepted[client][0], FitRes(Status(Code.OK, ""), Parameters([], ""), n, {**metrics}))
                for client, n in weights.items()
            }
        for client, reason in round.dropped.items():  # an exception, or our refusal, may quote the client
            self._witness.relays.hear(client, "failure", self._raised.pop(client, reason))
        claims = {client: result.num_examples for client, (_, result) in accepted.items()}
        for client, (arrays, weight) in self._witness.as_shown(claims).items():
            proxy, result = accepted[client]
            changes = {} if arrays is None else {"parameters": self._codec.waiting(arrays)}
            shown.append((proxy, replace(result, num_examples=weight, **changes)))
        return shown, failed

    def _marked(self, proxy: ClientProxy, instruction: Any, model: list[bytes], method: str) -> Order:
        engine, codec = self._witness.engine, self._codec
        if not instruction.parameters.tensors and method == "evaluate":
            return proxy, instruction
        if (tensors := list(instruction.parameters.tensors))[: len(model)] != model:
            raise self._witness.unmarked("parameters")
        engine.claim(client := self._name(proxy))
        engine.programs.follow(getattr(proxy, "grid", None))
        self._addressed[proxy.cid] = proxy, client
        stand_in = copy.copy(proxy)
        setattr(stand_in, method, partial(self._call, client, proxy, method))

        def marked() -> list[bytes]:
            engine.programs.note(engine.round, instruction.config)
            return codec.parameters(engine.copy_for(client)).tensors + tensors[len(model) :]

        config = (
            {**instruction.config, **engine.secure.request_of(client)}
            if engine.secure
            else instruction.config
        )
        return stand_in, replace(instruction, parameters=OnDemand(marked, codec.tensor_type), config=config)

    def _call(self, client: str, proxy: Any, method: str, ins: Any, *arguments: Any, **options: Any) -> Any:
        """Call the real proxy, and screen its result at once, so that no thread keeps a model."""
        with self._in_turn():
            marked = replace(ins, parameters=Parameters(ins.parameters.tensors, ins.parameters.tensor_type))
            ins.parameters.tensors = []  # Flower holds every instruction until the round ends
        if hasattr(proxy, "grid"):
            proxy = copy.copy(proxy)
            proxy.grid = SimpleNamespace(send_and_receive=partial(self._exchange, client, proxy.grid))
        try:
            result = getattr(proxy, method)(marked, *arguments, **options)
        except Exception as error:
            with self._in_turn():
                round, self._raised[client] = self._witness.engine.round, str(error) or type(error).__name__
                if client not in round.dropped:
                    round.drop(client, self._raised[client])
            raise
        with self._in_turn():
            return self._screened(client, result)

    def _exchange(
        self, client: str, grid: Grid, messages: Iterable[Message], timeout: float | None = None
    ) -> list[Message]:
        """Have the engine post a proxy's message, and receive the reply."""
        with self._in_turn():
            posted = [self._witness.engine.post(client, message) for message in messages]
        self._witness.summing.timeout = timeout or TIMEOUT
        replies = list(grid.send_and_receive(posted, timeout=timeout))
        with self._in_turn():
            return [reply for reply in replies if self._witness.engine.receive(reply)]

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
                if engine.secure:
                    engine.secure.offer(client, result.metrics.get(KEY))
                elif isinstance(result, FitRes):
                    arrays = self._codec.reply(result.parameters, self._parts)
                    witness.accept_update(client, arrays, result.num_examples)
                else:
                    scores = {**result.metrics, "loss": result.loss}
                    witness.accept_evaluation(client, result.num_examples, scores)
        if isinstance(result, FitRes):
            return replace(result, parameters=Parameters([], result.parameters.tensor_type))
        return result

    def _parts(self) -> set[tuple[int, ...]]:
        """The places, among the arrays sent, of each part of a model that clients commonly send back."""
        issuer = self._witness.engine.issuer
        places = {name: at for at, name in enumerate(issuer.reference)}
        return {tuple(places[n] for n in part if n in places) for part in usual_parts(issuer.model)}

    def _name(self, proxy: ClientProxy) -> str:
        if not proxy.cid.isdecimal():
            return f"node-{proxy.cid}"
        return self._witness.name_of(int(proxy.cid), getattr(proxy, "grid", None))


def _said(result: FitRes | EvaluateRes) -> list[Any]:
    """All that a result holds but its parameters."""
    return [result.status.message, result.num_examples, result.metrics, getattr(result, "loss", None)]
