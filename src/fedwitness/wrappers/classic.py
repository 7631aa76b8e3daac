"""The wrapper for Flower's classic API."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.common import parameters_to_ndarrays as to_ndarrays
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvgAndroid, FedAvgM, FedOpt, Strategy
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Stage
from fedwitness.flower._internals import calling_rounds, is_called_by_secagg, secagg_sum
from fedwitness.models.discovery import discover
from fedwitness.tensors import State
from fedwitness.wrappers.memory import strategies_in
from fedwitness.wrappers.natures import has_own_code, nature_of
from fedwitness.wrappers.opening import SettingsLike, WrappedRun
from fedwitness.wrappers.parameters import Codec
from fedwitness.wrappers.proxies import METHODS, Proxies
from fedwitness.wrappers.witness import Names, Witness
from fedwitness.wrappers.wrapper import Wrapper

Metrics = dict[str, Scalar]
SECURE = (
    "The app's workflow gives one mean as every client's reply, as secure aggregation does. Unless it is "
    "Flower's SecAgg+, the clients' marks cannot be taken out of that. Use Flower's default workflow, with "
    "aggregation.secure = true."
)


class ClassicWitnessStrategy(Wrapper, Strategy):
    """`WitnessStrategy` for strategies with `configure_fit`.

    `strategy`, `model`, `input_shape`, `run`, `example`, `classifier`, `settings`, `names` and `resume` are
    as there. Call `close()` before a `release` in the same process.
    """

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
        self.strategy, nature = strategy, nature_of(strategy)
        self._averages = nature.averages
        found = discover(model, input_shape, example, classifier)
        wrapped = WrappedRun(run, model, found, settings, nature.averages)
        self._witness = Witness(strategy, nature, wrapped, names, resume)
        self._witness.announce(self._witness.last_round)
        raw = any(isinstance(each, FedAvgAndroid) for _, each in strategies_in(strategy))
        self._codec = Codec(
            lambda: [tuple(t.shape) for t in self._witness.engine.issuer.reference.values()], raw
        )
        chooses = has_own_code(strategy, "configure_fit", "configure_evaluate")
        self._proxies = Proxies(self._witness, self._codec, chooses)
        self._scored: dict[int, tuple[float, Metrics] | None] = {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Give the first model. It is never left to a client, who would then hold it unmarked."""
        with self._witness.hook():
            self._proxies.guard(client_manager)
            if rounds := calling_rounds():
                self._witness.announce(rounds)
            with self._witness.apps_code():
                own = self.strategy.initialize_parameters(client_manager)
            if own and not self._witness.done:
                return own
            self._witness.memory.restore()  # for the riders
            return self._parameters(self._witness.engine.issuer.reference)

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        witness = self._witness
        with witness.hook():
            if server_round in self._scored:
                return self._scored.pop(server_round)
            if witness.engine.under_secagg and witness.training_open:  # Flower gave the sum up
                witness.finish_training(None, {}, lambda _: None)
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
            made = secagg_sum() if witness.engine.under_secagg else None
            if not made and (witness.engine.under_secagg or len(given) > len({*given.values()})):
                raise InputError(SECURE)
            shown = self._proxies.incoming(results, failures, made)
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
            shown = self._proxies.incoming(results, failures)
            result: tuple[float | None, Metrics] = None, {}
            with self._witness.averaging_scores():
                result = self.strategy.aggregate_evaluate(server_round, *shown)
            self._witness.finish_evaluation(result)
            return result

    def _configure(
        self, stage: Stage, number: int, parameters: Parameters, manager: ClientManager
    ) -> list[tuple[ClientProxy, Any]]:
        witness = self._witness
        with witness.hook():
            if is_called_by_secagg():
                witness.expect_secagg()
            self._proxies.guard(manager)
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
            return self._proxies.outgoing(plain, expected)

    def _score(self, number: int, state: State) -> Metrics | None:
        """The app's central evaluation, ahead of its turn so that the checkpoint can hold the accuracy."""
        result = self._scored[number] = self.evaluate(number, self._parameters(state))
        return result[1] if result else None

    def _parameters(self, state: State) -> Parameters:
        return self._codec.parameters(self._witness.as_arrays(state))
