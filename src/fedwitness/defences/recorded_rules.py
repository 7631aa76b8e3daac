"""The rules for clips and weights that a run's ledger fixes, applied to its rounds."""

from bisect import bisect_right
from collections.abc import Mapping
from operator import attrgetter

from fedwitness.defences.clipping import VOTING_ROUNDS, Bounds
from fedwitness.defences.weighing import weigh
from fedwitness.evidence.entries import Checkpoint, Upgrade
from fedwitness.evidence.run_record import RunRecord
from fedwitness.settings import Settings
from fedwitness.watermark.layout import Layout


def bounds_of(run: RunRecord, checkpoint: Checkpoint | None = None) -> Bounds:
    """The rules under which that checkpoint was made, or under which the next one will be."""
    upgrades = [each for each in run.of_kind(Upgrade) if checkpoint is None or each.index < checkpoint.index]
    return Bounds(**dict((upgrades[-1] if upgrades else run.start).bounds))


def may_thaw(run: RunRecord) -> bool:
    """Whether replies can move parameters that were frozen at the start. Formats 1 and 2 never let them.

    A private sum, a secure sum and a vote are over tensors that are fixed in advance.
    """
    settings, is_current = run.settings, run.start.format > 2 or bool(run.of_kind(Upgrade))
    is_fixed = settings.model.freeze_backbone or settings.privacy or settings.aggregation.rule == "topagg"
    return run.wrapped and is_current and not (is_fixed or settings.aggregation.secure)


def norm_votes(run: RunRecord, round: int) -> dict[str, float]:
    """The norms whose lower median, as a `Bounds.vote`, is that round's typical norm M_t, by client."""
    first = bisect_right(run.checkpoints, round - VOTING_ROUNDS, key=attrgetter("round"))
    last = bisect_right(run.checkpoints, round, first, key=attrgetter("round"))
    parts = [part for checkpoint in run.checkpoints[first:last] for part in checkpoint.contributions]
    return {part.client: part.norm for part in parts if part.norm is not None}


def metric_weights(run: RunRecord, claims: Mapping[str, int]) -> dict[str, int]:
    """What each client's metrics weigh.

    Evaluation counts other examples than the declared sizes do. So those stand in only where a claim would be
    cut, and only if every client has one.
    """
    bounds, sizes = bounds_of(run), run.settings.aggregation.sizes
    weights = weigh(claims, bounds.liars, {}, bounds.believed)
    if weights != claims and claims.keys() <= sizes.keys():
        return {client: sizes[client] for client in claims}
    return weights


def is_convex(settings: Settings, layout: Layout | None, wrapped: bool) -> bool:
    """Whether the run is set up for the coupling certificate: our own clients' plain SGD on a marked head."""
    head_only = layout is not None and layout.only_head_is_marked
    is_plain = settings.training.optimizer == "sgd" and not settings.training.momentum
    return head_only and is_plain and not (wrapped or settings.aggregation.secure)
