"""From the votes of noisy models to a class, and to bounds on its share and on its best rival's."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import betaincinv, ndtri

ABSTAIN = -1  # no class has this number
Bound = Literal["clopper-pearson", "hoeffding"]

_ROUNDING = 1e-12  # far more than SciPy's error, and always taken against the claim


@dataclass(frozen=True)
class Shares:
    """Bounds on the shares of each input's class and of its best rival.

    For each input, both bounds hold except with probability alpha. Where they overlap, it abstains.
    """

    predictions: np.ndarray
    top: np.ndarray  # at most the share of the selected class
    rival: np.ndarray  # at least the share of every other class

    def reach(self, sigma: float) -> np.ndarray:
        """The length below which no change of the weights changes the smoothed class (Cohen et al., 2019)."""
        with np.errstate(invalid="ignore"):
            gap = ndtri(self.top) - ndtri(self.rival)
        return np.where(self.predictions == ABSTAIN, 0.0, sigma / 2 * gap)


def bound_shares(selection: np.ndarray, estimation: np.ndarray, alpha: float, bound: Bound) -> Shares:
    """Choose each input's class, and bound its share and its best rival's.

    Both are counts, inputs by classes, from independent models. Every choice is made on `selection`.
    """
    chosen = selection.argmax(1)
    expected = selection * (estimation.sum(1) / selection.sum(1))[:, None]
    # Counting the rival's votes costs half of alpha, which pays only where the losing votes are spread.
    gaps = [np.subtract(*_bounds(expected, chosen, alpha, bound, apart)) for apart in (False, True)]
    top, rival = np.where(
        gaps[1] > gaps[0],
        _bounds(estimation, chosen, alpha, bound, True),
        _bounds(estimation, chosen, alpha, bound, False),
    )
    return Shares(np.where(top > rival, chosen, ABSTAIN), top, rival)


def lower_bound(votes: np.ndarray, total: np.ndarray, alpha: float, bound: Bound) -> np.ndarray:
    """Bound a share from below. The bound is above the true share with probability at most alpha."""
    if bound == "hoeffding":
        share = votes / total - np.sqrt(math.log(1 / alpha) / (2 * total))
    else:
        share = np.where(votes > 0, betaincinv(np.maximum(votes, 1e-9), total - votes + 1, alpha), 0.0)
    return np.maximum(share - _ROUNDING, 0.0)


def _bounds(
    votes: np.ndarray, chosen: np.ndarray, alpha: float, bound: Bound, apart: bool
) -> tuple[np.ndarray, np.ndarray]:
    total, is_chosen = votes.sum(1), np.arange(votes.shape[1]) == chosen[:, None]
    top = lower_bound(votes[is_chosen], total, alpha / 2 if apart else alpha, bound)
    if not apart:
        return top, 1 - top
    # No union over classes: the most-voted rival's bound is at least that of the truly strongest rival.
    most = np.where(is_chosen, 0, votes).max(1)
    return top, 1 - np.maximum(top, lower_bound(total - most, total, alpha / 2, bound))
