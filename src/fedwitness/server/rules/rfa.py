"""RFA: the geometric median of the round's updates."""

from fedwitness.defences.geometric_median import geometric_median
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.holding import Holding


class Rfa(Holding):
    """Takes the geometric median of the updates."""

    def __init__(self) -> None:
        super().__init__("rfa")

    def combine(self, updates: list[Update]) -> Step:
        median, shares = geometric_median([u.parameters for u in updates], [u.weight for u in updates])
        return Step(median, {}, {update.client: share for update, share in zip(updates, shares, strict=True)})
