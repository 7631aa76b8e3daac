"""What each client may weigh, and how long its update may be, given the rounds before.

A larger part in a round raises a client's mu, and so lowers the score of its own leak. So both rise slowly.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from fedwitness.defences.clipping import Bounds
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.defences.weighing import weigh
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.run_record import RunRecord

RISE = 1.25  # from one of a client's rounds to its next: honest norms vary by less, and mu gains little
NEWCOMER = 2  # times the heaviest client so far, for one that joins after the first round


def most_widening(bounds: Bounds, heaviness: float) -> float:
    """Give the most by which a heavy client's clip may widen: updates grow with the root of the steps."""
    return math.sqrt(min(max(heaviness, 1), bounds.believed or 1))


def least_multiple(bounds: Bounds) -> float:
    """The smallest that a client's own clip can be, in typical norms. 0 if the clip does not follow them."""
    multiple = bounds.update_clip_multiple or 0.0
    return min(multiple, RISE) if bounds.narrows else multiple


@dataclass(frozen=True)
class _Standing:
    claim: int
    weight: int
    earlier_weight: int  # in its round before, so that one short round does not set it back
    reach: float  # its clipped update's norm, in typical norms


class Standings:
    """Follows each client's weight and update size from round to round."""

    def __init__(self, run: RunRecord) -> None:
        self._run, self._bounds, self._settings = run, bounds_of(run), run.settings.aggregation
        self._latest: dict[str, _Standing] = {}
        self._read = self._heaviest = 0
        self.typical_weight = 0  # the lower median of the last round's; 0 before the first

    def before(self, checkpoint: Checkpoint | None = None) -> Self:
        """Take in the rounds before that checkpoint, or all so far. It can only move forward."""
        end = len(self._run.checkpoints) if checkpoint is None else checkpoint.model
        for at in range(self._read, end):
            self._take_in(self._run.checkpoints[at])
        self._read = max(self._read, end)
        return self

    def weights(self, claims: Mapping[str, int]) -> dict[str, int]:
        """What each client weighs in the next round, with these claims."""
        if self._settings.weights == "equal":
            return dict.fromkeys(claims, 1)
        risen = {client: min(claim, self.most_weight(client)) for client, claim in claims.items()}
        bounds = self._bounds
        return weigh(risen, bounds.liars, self._settings.sizes, bounds.believed, self.typical_weight)

    def most_weight(self, client: str) -> int:
        """The highest claim of the client's that can count in the next round."""
        if not (self._bounds.believed and self._latest):
            return self._settings.max_examples
        known = self._latest.get(client)
        return (
            max(self.typical_weight, math.ceil(RISE * max(known.weight, known.earlier_weight)))
            if known
            else NEWCOMER * self._heaviest
        )

    def has_claimed(self, client: str, claim: int) -> bool:
        """Whether that was the client's last claim."""
        return client in self._latest and self._latest[client].claim == claim

    def widening(self, client: str, heaviness: float) -> float:
        """The client's update clip over the round's, if it weighs `heaviness` times the typical client."""
        bounds, widest = self._bounds, most_widening(self._bounds, heaviness)
        if not (bounds.narrows and bounds.update_clip_multiple and client in self._latest):
            return widest
        return min(widest, RISE * max(1, self._latest[client].reach) / bounds.update_clip_multiple)

    def _take_in(self, checkpoint: Checkpoint) -> None:
        weights, multiple = [], self._bounds.update_clip_multiple
        for part in checkpoint.contributions:
            if part.counted and part.examples:
                kept = min(self._bounds.vote(part.norm or 0), part.clip or 0)
                reach = multiple * kept / checkpoint.update_clip if multiple and checkpoint.update_clip else 0
                earlier = self._latest[part.client].weight if part.client in self._latest else 0
                self._latest[part.client] = _Standing(part.examples, part.counted, earlier, reach)
                weights.append(part.counted)
        if weights:
            self.typical_weight = statistics.median_low(weights)
            self._heaviest = max(each.weight for each in self._latest.values())
