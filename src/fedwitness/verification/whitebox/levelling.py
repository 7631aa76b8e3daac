"""Taking extreme scales out of a suspect's rows and columns, so that float32 can hold what is left.

A leaker can multiply a unit by 2^500 and divide its readers by as much. Nothing here sees a code.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Trained layers stay far within this many powers of two, and the readers undo milder scales by themselves.
MOST_BITS = 16
FAINT_SHARE = 0.05  # of the units may be as faint as they like, as a vocabulary's unused tokens are
STEPS, SETTLED_BITS = 12, 0.1  # one step is exact for a dense layer, and a pruned one needs more


def is_skewed(weight: Tensor) -> bool:
    """Whether the layer's largest value is extreme, in itself or against the faint rows and columns."""
    return max(_extremes(weight)) > MOST_BITS


def levelled(weight: Tensor) -> Tensor:
    """The weight as float32. If it is skewed, its rows and columns are first brought to a like size."""
    size, spread = _extremes(weight)
    if spread <= MOST_BITS:
        return (weight / weight.abs().max() if size > MOST_BITS else weight).float()
    bits = weight.double().abs().log2().reshape(*weight.shape[:2], -1)
    # Norms ignore tiny values in place of pruned ones, and medians see through real zeros.
    sizes = max((_balanced(bits, measure) for measure in (_log_norm, _log_median)), key=_evenness)
    return sizes.view(weight.shape).float() * weight.sign().float()


def _extremes(weight: Tensor) -> tuple[float, float]:
    """How many powers of two the largest value lies from 1, and above the faint rows or columns."""
    if weight.ndim < 2 or not weight.numel():
        return 0.0, 0.0
    others = [[axis for axis in range(weight.ndim) if axis != kept] for kept in (0, 1)]
    peaks = [weight.amax(axes).maximum(-weight.amin(axes)) for axes in others]  # with no copy of the layer
    bits = [each[each > 0].double().log2() for each in peaks]
    if not len(bits[0]):
        return 0.0, 0.0
    faint = min(float(each.kthvalue(1 + int(FAINT_SHARE * len(each))).values) for each in bits)
    largest = float(bits[0].max())
    return abs(largest), largest - faint


def _balanced(bits: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
    """Sizes up to 1, from their logarithms, with `measure` made equal over the rows and over the columns."""
    for _ in range(STEPS):
        for _axis in ("rows", "columns"):
            shifts = measure(bits.flatten(1))
            bits = (bits - shifts.nan_to_num(0, 0, 0)[:, None, None]).transpose(0, 1)
        shifts = shifts[shifts.isfinite()]
        if shifts.max() - shifts.min() < SETTLED_BITS:
            break
    return (bits - bits.max()).exp2().contiguous()


def _log_norm(bits: Tensor) -> Tensor:
    top = bits.amax(1)
    return top + (bits - top[:, None]).exp2().norm(dim=1).log2()


def _log_median(bits: Tensor) -> Tensor:
    return bits.where(bits.isfinite(), torch.nan).nanmedian(1).values


def _evenness(sizes: Tensor) -> float:
    """The root of the number of values that count. A wrong scale leaves few."""
    return float(sizes.sum() / sizes.norm())
