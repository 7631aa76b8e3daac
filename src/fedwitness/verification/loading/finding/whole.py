"""Which of the file's tensors is like which of the run's matrices, in some order of its axes."""

import heapq
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from fedwitness.verification.loading.finding.lines import SAMPLE_COST, Effort
from fedwitness.verification.loading.finding.views import Turn, levelled_lines, readable, spread, turns
from fedwitness.verification.loading.stored import Tensors

_ROWS, _COLUMNS = 32, 64  # in such a sample, unrelated layers correlate by about 0.02
# A correlation counts if it is five standard deviations from chance. It must reach the first figure anyway,
# as unrelated trained layers share some structure, and need not pass the second, which rounding allows.
_SIGMAS, _LEAST_ALIKE, _SURELY_ALIKE = 5, 0.3, 0.95
_STRAY_SHARE = 0.1  # of the rows or the columns may be unlike; one gate of four out of place is more
_KEPT = 64  # tensors for each matrix, the likeliest: every clone of a block, in a model and its average


class Likeness(NamedTuple):
    """How like a matrix a tensor is, at its best."""

    correlation: float
    turn: Turn
    is_even: bool  # it is alike all over, so its rows and columns are in place


Alike = dict[str, dict[str, Likeness]]


def likenesses(ours: Tensors, theirs: Tensors, effort: Effort) -> Alike:
    """For each of our matrices, the tensors of its size that are more like it than chance allows."""
    samples: dict[tuple[int, ...], dict[str, Tensor]] = defaultdict(dict)
    sizes = {tensor.size for tensor in theirs.values()}
    for name, matrix in ours.items():
        shape = tuple(size for size in matrix.shape if size > 1)
        if matrix.size in sizes and (sample := _sample(matrix.read().reshape(shape[0], -1))).any():
            first = matrix.shape.index(shape[0])
            samples[matrix.shape[first:]][name] = sample
    stacks = {shape: normalize(torch.stack([*each.values()]).flatten(1)) for shape, each in samples.items()}
    found: Alike = {name: {} for name in ours}
    for other, tensor in theirs.items():
        ways = [
            (s, turn) for s in samples if math.prod(s) == tensor.size for turn in turns(tensor.shape, s[1:])
        ]
        if not ways or (values := readable(tensor)) is None:
            continue
        if not effort.allows(2 * SAMPLE_COST * len(ways)):  # it may still be one of ours as it stands
            ways = [(shape, turn) for shape, turn in ways if not turn.moves(tensor.shape)]
        for shape, turn in ways:
            sample = _sample(turn.of(values))
            correlations = stacks[shape] @ normalize(sample.flatten(), dim=0)
            for at in (correlations > _LEAST_ALIKE).nonzero()[:, 0].tolist():
                name, correlation = list(samples[shape])[at], float(correlations[at])
                own, best = samples[shape][name], found[name].get(other)
                chance = min(_SURELY_ALIKE, _SIGMAS / math.sqrt(own.count_nonzero()))
                if correlation > (best.correlation if best else chance):
                    found[name][other] = Likeness(
                        correlation, turn._replace(shape=ours[name].shape), _is_even(own, sample, correlation)
                    )
    return {
        name: dict(heapq.nlargest(_KEPT, each.items(), lambda pair: pair[1])) for name, each in found.items()
    }


def _sample(matrix: Tensor) -> Tensor:
    return levelled_lines(matrix[spread(len(matrix), _ROWS)[:, None], spread(matrix.shape[1], _COLUMNS)])


def _is_even(ours: Tensor, theirs: Tensor, correlation: float) -> bool:
    strays = (
        (cosine_similarity(ours, theirs, axis) < correlation / 2) & ours.any(axis) & theirs.any(axis)
        for axis in (0, 1)
    )
    return all(each.float().mean() <= _STRAY_SHARE for each in strays)
