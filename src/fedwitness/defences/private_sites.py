"""The server's noise where sites train under budgets of their own.

Such a site's update is mostly its own noise. That tells nothing of its code, but the server cannot know so,
and must count the whole length in the site's mu. With the usual noise, even an untouched copy might then
not trace. But a model that learns under the sites' noise can bear about as much again.
"""

import math
from collections.abc import Collection

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.evidence.run_record import RunRecord

MOST_OF_SCORE, THRESHOLD = 0.95, 10.0  # mu may take this share of an untouched copy's score, less that
MOST_OVER_SITES = 1.5  # the deviation, over that of the sites' noise. Two equal sites need a little over 1.


def may_follow_sites(run: RunRecord, round: int) -> bool:
    """Whether that round's updates can raise its noise. Past round 1, no reply of its own decides that."""
    if run.wrapped or not bounds_of(run).noise_calibrated or run.settings.aggregation.rule != "fedavg":
        return False
    if run.simulated:
        return run.settings.site_privacy is not None
    last = next((c for c in reversed(run.checkpoints) if c.finishes_round and c.round < round), None)
    return any(part.epsilon for part in last.contributions) if last else run.settings.rounds > 1


def noise_to_trace(influences: Collection[float], parameters: int, score: float) -> float:
    """Give the deviation at which private sites' copies trace, or 0 if the model could not bear it.

    `influences` are those sites' shares times their updates' lengths, and `score` an untouched copy's.
    """
    most_mu = MOST_OF_SCORE * score - THRESHOLD
    if not influences or most_mu <= 0:
        return 0.0
    needed, theirs = max(influences) / most_mu, math.hypot(*influences) / math.sqrt(parameters)
    return needed if needed <= MOST_OVER_SITES * theirs else 0.0
