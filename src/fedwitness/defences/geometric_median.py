"""The weighted geometric median, by RFA's smoothed Weiszfeld iteration (Pillutla et al., 2022)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedwitness.tensors import State

SMOOTHING = 1e-5  # the reference code's floor under distances, which keeps a near point's weight finite
TOLERANCE = 1e-7  # relative change at which the shares count as settled: about float32's precision
MAX_STEPS = 1000  # a generous cap, since a step costs only a product with the small Gram matrix
_CHUNK = 1 << 22  # float64 values in memory at once: 32 MiB


def geometric_median(
    points: Sequence[Mapping[str, Tensor]], weights: Sequence[float]
) -> tuple[State, list[float]]:
    """The point with the least weighted sum of distances, and the shares that mix `points` into it."""
    shares = _shares(_gram(points), torch.tensor(weights, dtype=torch.float64)).tolist()
    median = {}
    for name, first in points[0].items():
        total = torch.zeros_like(first, dtype=torch.float64)
        for point, share in zip(points, shares, strict=True):
            total.add_(point[name], alpha=share)
        median[name] = total.to(first.dtype)
    return median, shares


def _shares(gram: Tensor, weights: Tensor) -> Tensor:
    """Every iterate is a mix of the points, so a step needs only their inner products.

    It starts at the origin and stops when the shares settle. A start at the mean, or a stop on the
    objective's relative change, would let one far point decide where the iteration ends.
    """
    shares = torch.zeros_like(weights)
    for _ in range(MAX_STEPS):
        overlaps = gram @ shares
        distances = (gram.diagonal() - 2 * overlaps + shares @ overlaps).clamp(min=SMOOTHING**2).sqrt()
        pulls = weights / distances
        previous, shares = shares, pulls / pulls.sum()
        if torch.allclose(shares, previous, rtol=TOLERANCE, atol=0):
            break
    return shares


def _gram(points: Sequence[Mapping[str, Tensor]]) -> Tensor:
    gram = torch.zeros(len(points), len(points), dtype=torch.float64)
    width = max(1, _CHUNK // len(points))
    for name in points[0]:
        for columns in zip(*(point[name].reshape(-1).split(width) for point in points), strict=True):
            block = torch.stack(columns).double()
            gram += (block @ block.T).cpu()
    return gram
