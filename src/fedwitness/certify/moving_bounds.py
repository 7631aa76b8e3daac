"""Clips and noise that follow the updates differ between twin runs. This is what that can cost a proof.

Each `counts` holds numbers of clients whose updates in the attacked round differ between the twins.
"""

import math

import numpy as np

from fedwitness.certify import history
from fedwitness.certify.defences.clipping import typical_norm, typical_norm_range
from fedwitness.certify.mathematics import coupling_bound
from fedwitness.certify.recorded_rules import (
    bounds_of,
    norm_votes,
)
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.reading import Evidence

NOISE_ERROR = 1e-12  # the chance allowed for noise longer than its bound; a smaller one costs almost nothing


def clips(run: Evidence, checkpoint: Checkpoint, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest update clip that the attacked round can have, and how far another clip moves its mean."""
    recorded, multiple = run.update_clip(checkpoint), run.start.bounds.update_clip_multiple
    if recorded is None or multiple is None:
        return np.full(len(counts), math.inf if recorded is None else recorded), np.zeros(len(counts))
    earlier = typical_norm(norm_votes(run, checkpoint.round - 1).values())
    lowest, highest = (
        multiple * np.maximum(earlier, each) for each in _typical(run, checkpoint.round, counts)
    )
    norms = np.array([part.norm or 0.0 for part in checkpoint.contributions])
    shares = np.array([part.weight or 0.0 for part in checkpoint.contributions])
    kept = np.minimum(norms, recorded)
    changes = (np.abs(np.minimum(norms, each[:, None]) - kept) @ shares for each in (lowest, highest))
    return highest, np.maximum(*changes)


def idle_distance(run: Evidence, attacked: int | None, counts: np.ndarray) -> np.ndarray:
    """The distance between twins up to which neither has an update clipped after the attacked round."""
    room, multiple = np.full(len(counts), math.inf), run.start.bounds.update_clip_multiple
    for checkpoint in history.since(run, attacked)[1:]:
        longest, round = history.longest_update([checkpoint]), checkpoint.round
        if multiple is None:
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
    bounds, noised = bounds_of(run), [c.noise for c in run.checkpoints if c.finishes_round]
    if not bounds.noise_follows or attacked not in (None, 1):
        return np.zeros(len(counts))
    level = bounds.sigma(typical_norm(norm_votes(run, 1).values()))
    lowest, highest = (np.array(list(map(bounds.sigma, each))) for each in _typical(run, 1, counts))
    # At a level of 0, the ledger does not show which rounds were left without noise on purpose.
    rounds = np.count_nonzero(noised) if level else len(noised)
    # A standard Gaussian vector is longer than its root dimension plus t with a chance under exp(-t^2 / 2).
    length = math.sqrt(bounds.parameters) + math.sqrt(2 * math.log(len(noised) / NOISE_ERROR))
    return np.asarray(np.maximum(highest - level, level - lowest) * rounds * length)


def model_clip_obstacles(run: Evidence, attacked: int | None) -> list[str]:
    """An attack can lower a following model clip. That is harmless if the models fit its lowest value."""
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


def _typical(run: Evidence, round: int, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that the round's typical norm can be."""
    votes = sorted(norm_votes(run, round).values())
    lowest, highest = np.array([typical_norm_range(votes, int(count)) for count in counts]).T
    return lowest, highest
