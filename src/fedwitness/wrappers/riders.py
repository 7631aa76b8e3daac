"""Riders: arrays that travel beside the model and are no part of it, such as SCAFFOLD's control variates.

They carry no mark, and stay the app's own: the run's models do not hold them.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flwr.app import Array, ArrayRecord

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Relay
from fedwitness.flower.records import from_record
from fedwitness.models.sharing import keys_by_name
from fedwitness.server.engine import Engine
from fedwitness.tensors import State, digest
from fedwitness.wrappers.relays import Relays
from fedwitness.wrappers.rider_totals import Totals
from fedwitness.wrappers.stowaways import refuse_second_model

logger = logging.getLogger(__name__)


class Riders:
    """Takes riders off the app's arrays, puts them back, and checks those that leave.

    `refusal` says why this run cannot have any, if so.
    """

    def __init__(self, engine: Engine, relays: Relays, refusal: str | None) -> None:
        self._engine, self._relays, self._refusal = engine, relays, refusal
        # What a resume needs: the riders in the app's global arrays, the order of all keys there, and the
        # digest of the riders that are known to hold nothing but a noised mean.
        self.held: dict[str, Any] = {"arrays": ArrayRecord(), "order": [], "vouched": ""}
        self.sent = State()  # in the latest batch of messages
        self.travel = False  # whether any have left
        # A total would carry a copy into later rounds, which the verdict on a stateless client leaves out.
        self.totals = Totals(engine.run.folder, allowed=not engine.run.settings.watermark.stateless_clients)

    def split(self, arrays: ArrayRecord) -> tuple[ArrayRecord, ArrayRecord]:
        """The model's arrays among the app's own, and the riders."""
        names, keys = self._engine.run.start.tensors, self._engine.keys
        if len(arrays) <= len(names):
            return arrays, ArrayRecord()
        return apart(arrays, keys if keys <= arrays.keys() else {*model_keys(arrays, names, len(names))})

    def hold(self, arrays: ArrayRecord) -> ArrayRecord:
        """Keep the riders of the app's global arrays, and give the model's."""
        model, self.held["arrays"] = self.split(arrays)
        self.held["order"] = list(arrays) if self.held["arrays"] else []
        if self.held["arrays"] and self._refusal:
            raise InputError(self._refusal)
        return model

    def vouch_for(self, riders: ArrayRecord) -> None:
        """Hold riders that only Flower's own code has made from the replies' noised mean."""
        self.held |= {"arrays": ArrayRecord({**riders}), "vouched": digest(from_record(riders))}

    def joined(self, model: ArrayRecord) -> ArrayRecord:
        """The model's arrays with the riders that are held, as the app had them."""
        if not self.held["arrays"]:
            return model
        arrays, order = {**model, **self.held["arrays"]}, self.held["order"]
        return ArrayRecord({key: arrays[key] for key in (order if {*order} == arrays.keys() else arrays)})

    def leaving(self, batch: Iterable[Mapping[str, Array]]) -> None:
        """Check and record the riders of a batch of messages, or raise InputError."""
        self.sent, issuer, is_vouched = State(), self._engine.issuer, True
        for riders in {tuple(map(id, each.values())): each for each in batch if each}.values():
            try:
                tensors = from_record(riders)
            except ValueError as error:
                raise InputError(
                    f"The strategy sends, beside the model, what is not numbers: {error}"
                ) from error
            refuse_second_model(tensors, issuer)
            if self._refusal:
                raise InputError(self._refusal)
            is_vouched &= digest(tensors) == self.held["vouched"]
            self.sent |= tensors
        if self.sent and not self.travel and issuer.run.layout:
            logger.warning(
                "Messages hold %d arrays beside the model. They carry no mark, and replies' arrays of their "
                "shapes are clipped and noised as updates are. If they are weights, add them to `model`.",
                len(self.sent),
            )
        self.travel |= bool(self.sent)
        if not is_vouched and any(each.heard for each in reversed(issuer.run.of_kind(Relay))):
            self._relays.own_model(self._engine.round.number)


def model_keys(keys: Collection[str], names: Collection[str], count: int) -> list[str]:
    """The keys of the model's arrays among an app's: those with its `names`, or else the first `count`."""
    return [key for key in keys if keys_by_name(names, [key])] or list(keys)[:count]


def apart(arrays: ArrayRecord, keys: set[str]) -> tuple[ArrayRecord, ArrayRecord]:
    """The arrays with these keys, and the others."""
    inside = {key: array for key, array in arrays.items() if key in keys}
    return ArrayRecord(inside), ArrayRecord({key: arrays[key] for key in arrays if key not in keys})
