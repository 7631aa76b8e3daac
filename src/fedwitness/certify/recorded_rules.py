"""The rules for clips and weights that a run's ledger fixes, applied to its rounds."""

from bisect import bisect_right
from collections.abc import Mapping
from operator import attrgetter

from fedwitness.certify.defences.clipping import VOTING_ROUNDS, Bounds
from fedwitness.certify.defences.weighing import weigh
from fedwitness.evidence.reading import Evidence


def bounds_of(run: Evidence) -> Bounds:
    return Bounds(**dict(run.start.bounds))


def norm_votes(run: Evidence, round: int) -> dict[str, float]:
    """The norms whose lower median is that round's typical norm, M_t in `Bounds`, by client."""
    first = bisect_right(run.checkpoints, round - VOTING_ROUNDS, key=attrgetter("round"))
    last = bisect_right(run.checkpoints, round, first, key=attrgetter("round"))
    parts = [part for checkpoint in run.checkpoints[first:last] for part in checkpoint.contributions]
    return {part.client: part.norm for part in parts if part.norm is not None}


def client_weights(run: Evidence, claims: Mapping[str, int]) -> dict[str, int]:
    """What each client weighs in a round of this run with these claims."""
    settings = run.settings.aggregation
    if settings.weights == "equal":
        return dict.fromkeys(claims, 1)
    return weigh(claims, run.start.bounds.liars, settings.sizes)


def metric_weights(run: Evidence, claims: Mapping[str, int]) -> dict[str, int]:
    """What each client's metrics weigh.

    Evaluation counts other examples than the declared sizes do. So those stand in only where a claim would be
    cut, and only if every client has one.
    """
    weights, sizes = weigh(claims, run.start.bounds.liars, {}), run.settings.aggregation.sizes
    if weights != claims and claims.keys() <= sizes.keys():
        return {client: sizes[client] for client in claims}
    return weights


def removes_own_marks(run: Evidence) -> bool:
    """False in a run that is set up for the convex proofs, which need each update as it was sent."""
    layout, training = run.layout, run.settings.training
    head_only = layout is not None and layout.carriers == (layout.head,) and layout.feature_layer is None
    return not (head_only and training.optimizer == "sgd" and training.momentum == 0)
