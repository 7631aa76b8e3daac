"""Clips and noise that follow the updates differ between twin runs. This is what that can cost a proof.

Each `counts` holds numbers of clients whose updates in the attacked round differ between the twins.
"""

import math

import numpy as np

from fedwitness.certify import history
from fedwitness.certify.mathematics import coupling_bound
from fedwitness.defences.clipping import typical_norm, typical_norm_range
from fedwitness.defences.private_sites import may_follow_sites
from fedwitness.defences.recorded_rules import (
    bounds_of,
    norm_votes,
)
from fedwitness.defences.standings import Standings, least_multiple, most_widening
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.reading import Evidence

NOISE_ERROR = 1e-12  # the chance allowed for noise longer than its bound; a smaller one costs almost nothing


def clips(run: Evidence, checkpoint: Checkpoint, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest update clip that the attacked round can have, and how far another clip moves its mean."""
    bounds, recorded = bounds_of(run, checkpoint), run.update_clip(checkpoint)
    if recorded is None or not bounds.update_clip_follows:
        return np.full(len(counts), math.inf if recorded is None else recorded), np.zeros(len(counts))
    earlier = typical_norm(norm_votes(run, checkpoint.round - 1).values())
    low, high = (np.maximum(earlier, each) for each in _typical(run, checkpoint.round, counts))
    lowest = least_multiple(bounds) * low
    highest = _widest_multiple(run, checkpoint) * np.array(list(map(bounds.vote, high)))
    norms = np.array([part.norm or 0.0 for part in checkpoint.contributions])
    shares = np.array([part.weight or 0.0 for part in checkpoint.contributions])
    kept = np.minimum(norms, [part.clip or recorded for part in checkpoint.contributions])
    changes = (np.abs(np.minimum(norms, each[:, None]) - kept) @ shares for each in (lowest, highest))
    return highest, np.maximum(*changes)


def idle_distance(run: Evidence, attacked: int | None, counts: np.ndarray) -> np.ndarray:
    """The distance between twins up to which neither has an update clipped after the attacked round."""
    room = np.full(len(counts), math.inf)
    for checkpoint in history.since(run, attacked)[1:]:
        longest, round = history.longest_update([checkpoint]), checkpoint.round
        if not (multiple := least_multiple(bounds_of(run, checkpoint))):
            room = np.minimum(room, coupling_bound.headroom(run.update_clip(checkpoint), longest))
            continue
        # An attacker's norm counts towards the typical norm until that client next trains.
        standing = len(norm_votes(run, round)) - len(checkpoint.contributions)
        typical = np.maximum(
            _typical(run, round - 1, counts)[0], _typical(run, round, np.minimum(counts, standing))[0]
        )
        room = np.minimum(room, coupling_bound.headroom(multiple * typical, longest, multiple))
    return room


def noise_shifts(run: Evidence, attacked: int | None, counts: np.ndarray) -> np.ndarray:
    """How far all rounds' noise can move the twins apart, if an attack on round 1 changes its level."""
    bounds, noised = (
        bounds_of(run, run.checkpoints[0]),
        [c.noise for c in run.checkpoints if c.finishes_round],
    )
    if not bounds.noise_follows or bounds.noise_calibrated or attacked not in (None, 1):
        return np.zeros(len(counts))
    level = bounds.sigma(typical_norm(norm_votes(run, 1).values()))
    lowest, highest = (np.array(list(map(bounds.sigma, each))) for each in _typical(run, 1, counts))
    # At a level of 0, the ledger does not show which rounds were left without noise on purpose.
    rounds = np.count_nonzero(noised) if level else len(noised)
    # A standard Gaussian vector is longer than its root dimension plus t with a chance under exp(-t^2 / 2).
    length = math.sqrt(bounds.parameters) + math.sqrt(2 * math.log(len(noised) / NOISE_ERROR))
    return np.asarray(np.maximum(highest - level, level - lowest) * rounds * length)


def noise_obstacles(run: Evidence, attacked: int | None) -> list[str]:
    """Say why the twins' noise may differ: it is the same only while nothing that it follows has moved."""
    rounds = [c for c in history.since(run, attacked) if c.finishes_round]
    if any("softmax" in c.facts for c in rounds):
        return [
            "That round's updates chose its noise. Give the wrapper `classifier`, or ask about a later one."
        ]
    if any(c.covered and may_follow_sites(run, c.round) for c in rounds):
        return [
            "A site that says it is private can raise that round's noise. Set aggregation.noise to a number."
        ]
    if any(c.facts.get("unmoved") for c in rounds):
        return ["Some trained tensors got no noise, as no client moved them. An attacker could change that."]
    if bounds_of(run, run.latest).noise_calibrated and any(c.covered for c in rounds[1:]):
        return [
            "The noise follows the model, so an attack changes it in later rounds. Set aggregation.noise to "
            "a number, or ask about the last round."
        ]
    return []


def model_clip_obstacles(run: Evidence, attacked: int | None) -> list[str]:
    """Say why an attack could matter by lowering the model clip. It cannot if the models fit its lowest."""
    bounds = bounds_of(run)
    if not bounds.model_clip_follows:
        return []
    travelled = sum(c.typical_norm or 0.0 for c in run.checkpoints if c.round < (attacked or 1))
    for checkpoint in history.since(run, attacked):
        least = bounds.rho(checkpoint.round, travelled)
        if least is not None and least != bounds.model_clip_max and (checkpoint.model_norm or 0) > least:
            return [
                f"The model clip follows the updates, and an attack could make it bind otherwise in round "
                f'{checkpoint.round}. Set aggregation.model_clip to a number or "off".'
            ]
    return []


def _widest_multiple(run: Evidence, checkpoint: Checkpoint) -> float:
    """The largest that any client's own clip could have been in that round, in typical norms."""
    bounds, settings = bounds_of(run, checkpoint), run.settings.aggregation
    standings, members = Standings(run).before(checkpoint), history.members(run)
    heaviest = max(settings.sizes.get(name) or standings.most_weight(name) for name in members)
    usual = standings.typical_weight or min(settings.sizes.get(name, 1) for name in members)
    heaviness = 1 if settings.weights == "equal" else heaviest / usual
    return (bounds.update_clip_multiple or 0) * most_widening(bounds, heaviness)


def _typical(run: Evidence, round: int, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that the round's typical norm can be."""
    votes = sorted(norm_votes(run, round).values())
    lowest, highest = np.array([typical_norm_range(votes, int(count)) for count in counts]).T
    return lowest, highest
