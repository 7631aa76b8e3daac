"""The built-in rules that are functions of a whole round, as a user's own is."""

from functools import partial

from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, MultiKrum

from fedwitness.defences.geometric_median import geometric_median
from fedwitness.server.rule_round import Combine, RuleRound
from fedwitness.server.rules.flower import by_flower
from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import State


def built_in(name: str, settings: AggregationSettings) -> Combine:
    """Give the function of the rule of that name."""
    if name == "rfa":
        return rfa
    strategies = {
        "fedavg": FedAvg(),
        "median": FedMedian(),
        "trimmed-mean": FedTrimmedAvg(beta=settings.trim),
        "krum": MultiKrum(
            num_malicious_nodes=settings.krum_malicious, num_nodes_to_select=settings.krum_keep
        ),
    }
    return partial(by_flower, strategy=strategies[name])


def rfa(round: RuleRound) -> State:
    """Take the geometric median of the updates."""
    median, shares = geometric_median(round.by_name, round.weights.tolist())
    round.shares = dict(zip(round.clients, shares, strict=True))
    return median
