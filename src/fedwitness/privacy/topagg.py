"""TopAgg (Wang et al., DataLens, CCS 2021): gradients become k signs each, summed under Gaussian noise."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedwitness.randomness import rounded_noise, uniform_noise

_VOTES_AT_ONCE = 1 << 19  # only bounds memory
_DENSE = 8  # coordinates a vote, up to which a row for each voter is smaller than its indices


class Votes(NamedTuple):
    """Voters' indices and signs, shaped (voters, ..., k). Each position in `...` is a query of its own."""

    indices: Tensor  # int64 coordinates
    positive: Tensor  # bool: +1 or -1


def sensitivity(top_k: int) -> float:
    """How far, in L2, replacing one voter can move one query's tally. Adding or removing one: half of it."""
    return 2 * math.sqrt(top_k)


def compress(gradients: Tensor, top_k: int, clip: float) -> Votes:
    """Turn the last axis into votes: keep the k largest, clip each, scale the largest to 1, draw signs.

    A sign's mean is its scaled value, so a small `clip` gives plain signs. NaN counts as zero.
    """
    if not 1 <= top_k <= gradients.shape[-1]:
        raise ValueError(f"top_k must be from 1 to {gradients.shape[-1]}, not {top_k}")
    if not clip > 0:
        raise ValueError(f"clip must be positive, not {clip}")
    gradients = gradients.detach().float().nan_to_num()
    indices = _largest(gradients.abs(), top_k)
    kept = gradients.gather(-1, indices).clamp(-clip, clip)
    scaled = (kept / kept.abs().amax(-1, keepdim=True)).nan_to_num()
    return Votes(indices, uniform_noise(kept.shape).to(kept.device) < (1 + scaled) / 2)


def _largest(values: Tensor, count: int) -> Tensor:
    if values.device.type != "cpu":
        return values.topk(count, sorted=False).indices
    # NumPy's selection is vectorised, and three times as fast as torch's.
    return torch.from_numpy(np.argpartition(values.numpy(), -count)[..., -count:]).contiguous()


def tally(votes: Votes, dimension: int) -> Tensor:
    """The exact sum over voters, as int64 shaped (..., dimension). It is not private yet.

    A coordinate that a voter names twice counts once, so the sensitivity holds for hostile votes too.
    """
    indices, positive = votes
    if indices.shape != positive.shape or indices.dtype != torch.int64 or positive.dtype != torch.bool:
        raise ValueError("votes must be int64 indices and bool signs of one shape")
    if ((indices < 0) | (indices >= dimension)).any():
        raise ValueError(f"a vote names a coordinate outside 0 to {dimension - 1}")
    if dimension <= _DENSE * indices.shape[-1]:  # needs no sorting, which takes twenty times as long
        rows = indices.new_zeros((*indices.shape[:-1], dimension), dtype=torch.int8)
        return rows.scatter_(-1, indices, 2 * positive.char() - 1).sum(0, dtype=torch.int32).long()
    total = indices.new_zeros((*indices.shape[1:-1], dimension))
    query_starts = torch.arange(0, total.numel(), dimension, device=total.device).view(*total.shape[:-1], 1)
    voters_at_once = max(1, _VOTES_AT_ONCE // max(1, math.prod(indices.shape[1:])))
    for where, signs in zip(indices.split(voters_at_once), positive.split(voters_at_once), strict=True):
        where, order = where.sort(stable=True)
        values = 2 * signs.gather(-1, order).long() - 1
        values[..., 1:] *= where[..., 1:] != where[..., :-1]
        total.view(-1).index_add_(0, (where + query_starts).flatten(), values.flatten())
    return total


def noisy_tally(votes: Votes, dimension: int, sigma: float) -> Tensor:
    """The tally plus N(0, sigma^2): per query, a Gaussian release of multiplier sigma / sensitivity(k)."""
    total = tally(votes, dimension)
    return (total + rounded_noise(total.shape, sigma).to(total.device)).float()


def agreed_signs(noisy: Tensor, level: float) -> Tensor:
    """+1 or -1 where a noisy tally reaches `level` in size, else 0. The paper's level is beta * voters."""
    return noisy.sign() * (noisy.abs() >= level)
