"""Whether the models that sites hold after a round would trace, judged from the ledger alone."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.run_record import RunRecord
from fedwitness.theorem.accounts import Accounts
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND, tests_of, threshold

if TYPE_CHECKING:
    from fedwitness.evidence.reading import Evidence

CAUTION = 0.8  # the code keeps out of some directions, and an untouched copy scores about this share


def expected_score(run: "Evidence", norms: Mapping[str, float]) -> float:
    """About what the latest copy scores with an update on it, whose tensors have these norms.

    It takes the update for white noise. A real one lies in few directions, which a trace mostly filters out.
    """
    layout, amplitudes, squares = run.marked_layout, run.amplitudes[run.latest.model], 0.0
    for layer, shape in run.carrier_shapes.items():
        read = len(run.patchwork.regions[layer][0].rows) * math.prod(shape[1:])
        mark, update = amplitudes[layer] * math.sqrt(shape.numel()), norms[layout.coded(layer)]
        squares += read * (mark / math.hypot(mark, update)) ** 2 if mark else 0.0
    return round(CAUTION * math.sqrt(squares), 1)


def margins(run: RunRecord, checkpoint: Checkpoint) -> dict[str, float]:
    """Each of the round's clients' expected score, over the score that would name it."""
    scores = {part.client: part.score for part in checkpoint.contributions if part.score is not None}
    if not scores:
        return {}
    began = run.checkpoints[checkpoint.model - 1].index
    accounts, needed = Accounts(run, since=began), threshold(tests_of(run), DEFAULT_ERROR_BOUND)
    return {
        client: score / accounts.of_round(client, checkpoint.round, began).needs(needed)
        for client, score in scores.items()
    }
