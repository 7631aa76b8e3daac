"""From privacy to robustness (Xie et al., arXiv 2209.04030): a few clients cannot move a private vote far.

`top` is a lower bound on the chance that a training predicts its likeliest class, and `runner_up` an upper
bound for every other class. The likeliest class stays if fewer clients than the result join or leave.
"""

import numpy as np
import numpy.typing as npt
from scipy.special import ndtri

Floats = npt.NDArray[np.float64]


def limit_from_epsilon(top: Floats, runner_up: Floats, epsilon: float, delta: float) -> Floats:
    """Give the published limit on attackers, for any (epsilon, delta)-private training."""
    slack = delta * np.exp(-epsilon) / -np.expm1(-epsilon)  # delta / (e^epsilon - 1), which cannot overflow
    with np.errstate(divide="ignore"):
        return np.log((top + slack) / (runner_up + slack)) / (2 * epsilon)


def limit_from_gaussian(top: Floats, runner_up: Floats, mu: float) -> Floats:
    """Give the limit on attackers if one client shifts training by `mu` deviations, and so k by k mu."""
    return (ndtri(top) - ndtri(runner_up)) / (2 * mu)
