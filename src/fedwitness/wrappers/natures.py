"""What is known of how a wrapped strategy aggregates, which decides where the round's noise can go."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, MultiKrum

from fedwitness.server.rules.base import Rule
from fedwitness.server.rules.flower import FlowerRule
from fedwitness.wrappers.memory import strategies_in

# Flower's own, on either API. Each does nothing with the replies' arrays but take their weighted mean.
ON_THE_MEAN = {
    "FedAvg",
    "FaultTolerantFedAvg",
    "FedAvgAndroid",
    "FedAvgM",
    "FedAdam",
    "FedAdagrad",
    "FedYogi",
}
ROBUST: dict[str, Callable[[Any], Any]] = {
    "FedMedian": lambda _: FedMedian(),
    "FedTrimmedAvg": lambda given: FedTrimmedAvg(beta=given.beta),
    "MultiKrum": lambda given: _krum(given.num_malicious_nodes, given.num_nodes_to_select),
    "Krum": lambda given: _krum(given.num_malicious_clients, given.num_clients_to_keep or 1),
}
MOST_GAIN = 10.0  # of an adaptive optimiser: with a smaller `tau`, it enlarges the clients' own noise as much


@dataclass(frozen=True)
class Nature:
    """How a strategy aggregates, as far as that is known."""

    name: str
    averages: bool  # as FedAvg does, so the engine's rules can stand in
    on_aggregate: bool  # its result follows from one aggregate of the replies, which the engine can compute
    robust_rule: Callable[[], Rule] | None  # gives that aggregate, if it is not the mean
    clips: bool  # it shortens each update, takes the mean, and adds noise of its own
    private: bool  # it adds noise for privacy, which the buffers must keep
    sums: bool  # it needs nothing of the replies but the means of their arrays and of their metrics
    gain: float  # how many times it enlarges noise in the aggregate, at most

    @property
    def takes_weights(self) -> bool:
        """Whether the strategy is known to take replies for weights, and never for differences."""
        return self.averages or self.on_aggregate or self.clips


def nature_of(strategy: object, is_stock_loop: bool = True) -> Nature:
    """Classify a strategy. Unless `is_stock_loop`, the app may weigh or edit the replies before it does."""
    name, layers = f"flower:{type(strategy).__name__}", [each for _, each in strategies_in(strategy)]
    *outer, inner = map(_aggregator, layers)
    is_known = is_stock_loop and all(each.startswith("DifferentialPrivacyClientSide") for each in outer)
    robust = ROBUST.get(inner) if is_known else None
    clipping = is_stock_loop and len(outer) == 1 and outer[0].startswith("DifferentialPrivacyServerSide")
    return Nature(
        name,
        averages=_aggregator(strategy) == "FedAvg",
        on_aggregate=is_known and (inner in ON_THE_MEAN or inner in ROBUST),
        robust_rule=robust and partial(FlowerRule, name, robust(layers[-1])),
        clips=clipping and inner == "FedAvg",
        private=any(hasattr(each, "noise_multiplier") for each in layers),
        sums=is_known and inner in ON_THE_MEAN - {"FedAvgAndroid"} and all("Fixed" in each for each in outer),
        gain=max(map(_gain, layers)),
    )


def has_own_code(strategy: object, *names: str) -> bool:
    """Whether the app, not Flower, wrote one of these functions of the strategy or of one inside it."""
    functions = (getattr(each, name, None) for _, each in strategies_in(strategy) for name in names)
    return any(each and not (getattr(each, "__module__", "") or "").startswith("flwr.") for each in functions)


def _aggregator(strategy: object) -> str:
    """The class of Flower's whose method aggregates for the strategy. Empty if the app wrote that method."""
    method = getattr(strategy, "aggregate_train", None) or getattr(strategy, "aggregate_fit", None)
    function = getattr(method, "__func__", None)
    is_flowers = function is not None and function.__module__.startswith("flwr.")
    return function.__qualname__.partition(".")[0] if function and is_flowers else ""


def _gain(strategy: Any) -> float:
    """Momentum adds noise up. An adaptive optimiser divides it by `tau` where a weight hardly moves."""
    if hasattr(strategy, "server_momentum"):
        return max(1.0, strategy.server_learning_rate / max(1 - strategy.server_momentum, 1e-3))
    if hasattr(strategy, "eta") and hasattr(strategy, "tau"):
        return min(MOST_GAIN, max(1.0, strategy.eta / max(strategy.tau, 1e-12)))
    return 1.0


def _krum(malicious: int, keep: int) -> MultiKrum:
    return MultiKrum(num_malicious_nodes=malicious, num_nodes_to_select=keep)
