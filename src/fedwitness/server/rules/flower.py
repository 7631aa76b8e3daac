"""Flower's own median, trimmed mean and Krum, run on the clipped updates."""

from flwr.app import Message, MessageType, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedwitness.flower._internals import make_message
from fedwitness.flower.records import from_record, to_record
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.holding import Holding


class FlowerRule(Holding):
    """Runs a Flower strategy on updates in place of models. It must keep no state and commute with a shift.

    That matters to Krum, which takes distances from float32 inner products: whole models would drown them.
    """

    def __init__(self, name: str, strategy: FedAvg) -> None:
        super().__init__(name)
        self._strategy = strategy

    def combine(self, updates: list[Update]) -> Step | None:
        arrays, _ = self._strategy.aggregate_train(1, [_as_reply(update) for update in updates])
        if arrays is None:
            return None
        step = from_record(arrays)
        return Step({name: step[name].to(like.dtype) for name, like in updates[0].parameters.items()}, {})


def _as_reply(update: Update) -> Message:
    metrics = MetricRecord({"num-examples": update.weight})
    content = RecordDict({"arrays": to_record(update.parameters), "metrics": metrics})
    return make_message(Metadata(0, "", 0, 0, "", "", 0.0, 1.0, MessageType.TRAIN), content)
