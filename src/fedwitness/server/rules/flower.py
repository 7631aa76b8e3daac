"""Flower's own median, trimmed mean and Krum, run on the clipped updates."""

from collections.abc import Mapping
from functools import partial

from flwr.app import Message, MessageType, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from fedwitness.flower._internals import make_message
from fedwitness.flower.records import from_record, to_record
from fedwitness.server.rule_round import RuleRound
from fedwitness.server.rules.holding import Holding
from fedwitness.tensors import State


class FlowerRule(Holding):
    """Aggregates as a strategy of Flower's does."""

    def __init__(self, name: str, strategy: FedAvg) -> None:
        super().__init__(name, partial(by_flower, strategy=strategy))


def by_flower(round: RuleRound, strategy: FedAvg) -> State | None:
    """Run a Flower strategy on updates in place of models. It must keep no state and commute with a shift.

    That matters to Krum, which takes distances from float32 inner products: whole models would drown them.
    """
    arrays, _ = strategy.aggregate_train(1, [*map(_as_reply, round.by_name, round.weights.tolist())])
    if arrays is None:
        return None
    step = from_record(arrays)
    return {name: step[name].to(like.dtype) for name, like in round.by_name[0].items()}


def _as_reply(update: Mapping[str, Tensor], weight: float) -> Message:
    content = RecordDict({"arrays": to_record(update), "metrics": MetricRecord({"num-examples": weight})})
    return make_message(Metadata(0, "", 0, 0, "", "", 0.0, 1.0, MessageType.TRAIN), content)
