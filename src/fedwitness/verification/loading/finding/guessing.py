"""Place the matrices in which no line is like ours, as when units were shuffled or removed on both sides.

Their shapes, the spread of their values, their names and their order are what is left to go by. The
alignment of units follows later.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cache

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedwitness.verification.loading.finding.names import Names
from fedwitness.verification.loading.finding.views import MOST_TURNED_AXES, Turn, readable, spread, turns
from fedwitness.verification.loading.finding.whole import Alike
from fedwitness.verification.loading.stored import Stored, Tensors

# Costs are logarithms of distances. A hint outweighs values that are up to three times nearer.
HINT = math.log(3)
_CERTAINTY = 10 * HINT
_IN_TURN = 0.03  # outweighs values where clones differ by less than a sixth of a mark
_RESIZING = 4 * HINT  # for each factor of e by which a width has changed
_QUANTILES, _SAMPLE = 33, 1 << 14  # enough to follow a distribution's shape to about 1%
NEGLIGIBLE = 0.003  # added to a distance: rounding alone moves a tensor that far
_NEVER = 1e9

Axes = Counter[tuple[int, ...]]  # how often each order of axes was met


def cheapest(costs: Mapping[str, Mapping[str, float]]) -> Names:
    """Give as many of our tensors as possible one of the file's each, at the least cost in all."""
    theirs = {name: at for at, name in enumerate(dict.fromkeys(n for each in costs.values() for n in each))}
    table = np.full((len(costs), len(theirs)), _NEVER)
    for row, each in zip(table, costs.values(), strict=True):
        row[[theirs[name] for name in each]] = list(each.values())
    ours, names = list(costs), list(theirs)
    return {
        ours[a]: names[b] for a, b in zip(*linear_sum_assignment(table), strict=True) if table[a, b] < _NEVER
    }


def likeliest(
    correlations: Mapping[str, Mapping[str, float]], places: Mapping[str, int], names: Names
) -> Names:
    """Share out the file's tensors, which lie at `places`, by how like ours they are.

    Blocks that began as clones may differ by less than a mark. Then names decide, or else the file's order,
    if the clones come at even steps and so were not shuffled.
    """
    met: Counter[str] = Counter()
    costs: dict[str, dict[str, float]] = defaultdict(dict)
    for name, options in correlations.items():
        others = sorted(options, key=places.__getitem__)
        is_even = len({places[b] - places[a] for a, b in itertools.pairwise(others)}) == 1
        for at, other in enumerate(others):
            hints = HINT * (names.get(name) == other) + _IN_TURN * (is_even and met[other] == at)
            costs[name][other] = math.log(1 - options[other] + NEGLIGIBLE) - hints
        met.update(others)
    return cheapest(costs)


def in_order(ours: Tensors, theirs: Tensors, kind: Callable[[Stored], Hashable]) -> Names:
    """Pair the tensors of each kind by their order, where both sides have equally many."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, theirs)):
        for name, tensor in tensors.items():
            groups[kind(tensor)][side].append(name)
    return {
        a: b
        for mine, yours in groups.values()
        if len(mine) == len(yours)
        for a, b in zip(mine, yours, strict=True)
    }


def quantiles(tensor: Tensor | None) -> Tensor:
    """The spread of a tensor's values, which reordering its units leaves unchanged."""
    if tensor is None:
        return torch.zeros(_QUANTILES)
    values = tensor.take(spread(tensor.numel(), _SAMPLE)).float().nan_to_num(0, 0, 0).sort().values
    return values[((torch.arange(_QUANTILES) + 0.5) * len(values) / _QUANTILES).long()]


def gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """From 0 to 1: how far each row of `theirs` lies from `ours`."""
    return ((theirs - ours).norm(dim=-1) / (theirs.norm(dim=-1) + ours.norm()).clamp(min=1e-30)).nan_to_num(1)


def guesses(
    ours: Tensors,
    theirs: Tensors,
    names: Names,
    alike: Alike,
    usual: Axes,
    may_be_resized: bool,
) -> Names:
    """The likeliest of the file's tensors for as many of our matrices as possible."""
    orders = in_order(ours, theirs, lambda t: t.size), in_order(ours, theirs, lambda t: t.ndim)
    spread_of = cache(lambda tensor: quantiles(readable(tensor)))
    costs: dict[str, dict[str, float]] = {name: {} for name in ours}
    for (name, matrix), (other, tensor) in itertools.product(ours.items(), theirs.items()):
        turn, is_named = fitting(matrix, tensor, usual), names.get(name) == other
        if turn and (turn.shape == matrix.shape or may_be_resized or is_named):
            hints = 2 * is_named + sum(order.get(name) == other for order in orders) / 2
            gap = float(gaps(spread_of(matrix), spread_of(tensor)))
            cost = math.log(gap + NEGLIGIBLE) + _RESIZING * _resizing(turn, matrix) - HINT * hints
            costs[name][other] = cost - _CERTAINTY * (other in alike[name])
    return cheapest(costs)


def fitting(matrix: Stored, tensor: Stored, usual: Axes) -> Turn | None:
    """The turn that gives the tensor the matrix's shape or, failing that, the nearest with its kernel."""
    plain = tuple(range(tensor.ndim))
    orders = [axes for axes, _ in usual.most_common() if len(axes) == tensor.ndim][:1]
    if not orders and tensor.ndim <= MOST_TURNED_AXES and any(list(axes) != sorted(axes) for axes in usual):
        # A file that has its filters' outputs last, as Keras does, has those of its dense layers last too.
        orders = sorted(itertools.permutations(plain), reverse=any(axes[0] for axes in usual))
    options = [Turn(axes, tuple(tensor.shape[axis] for axis in axes)) for axes in orders or [plain]]
    if tensor.size == matrix.size:
        options += [turn._replace(shape=matrix.shape) for turn in turns(tensor.shape, matrix.shape[1:])[:1]]
    options = [
        turn for turn in options if len(turn.shape) == matrix.ndim and turn.shape[2:] == matrix.shape[2:]
    ]
    return min(options, key=lambda turn: round(_resizing(turn, matrix), 6), default=None)


def _resizing(turn: Turn, matrix: Stored) -> float:
    return sum(abs(math.log(theirs / ours)) for theirs, ours in zip(turn.shape, matrix.shape, strict=True))
