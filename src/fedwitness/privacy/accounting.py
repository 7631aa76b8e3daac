"""The privacy that repeated Gaussian releases spend, from Google's dp-accounting.

A noise multiplier is the noise's standard deviation over the L2 sensitivity of what it is added to.
Without sampling, epsilon holds for whichever neighbours that sensitivity describes. With sampling, it
holds for adding or removing one unit, each unit must join each step independently (Poisson sampling),
and who joined must stay hidden from the observer. Every answer is rounded against the privacy claim.
"""

import math
from functools import lru_cache

import numpy as np

_ROOT_TOLERANCE = 1e-12  # of the search for epsilon; twice this is added, to round against the claim
_SMALLEST_SAMPLED_MULTIPLIER = 0.1  # below it the accountant's exponentials lose their precision
_LOSS_GRID_POINTS = 10_000  # trades tightness for time: any grid gives a valid bound


@lru_cache(maxsize=64)
def epsilon_spent(noise_multiplier: float, steps: int, delta: float, sampling_rate: float = 1.0) -> float:
    """An epsilon for which `steps` adaptive releases are (epsilon, delta)-private; infinite without noise."""
    _require(0 <= noise_multiplier < math.inf, "the noise multiplier must be finite and not negative")
    _require(steps >= 0, "the number of steps must not be negative")
    _require(0 < delta < 1, "delta must lie between 0 and 1")
    _require(0 < sampling_rate <= 1, "the sampling rate must be above 0 and at most 1")
    if steps == 0:
        return 0.0
    import dp_accounting  # slow to import, and most runs never get here

    # Gaussians compose to one Gaussian, whose curve is known exactly. Sampling can only improve on it.
    composed = noise_multiplier / math.sqrt(steps)
    with np.errstate(divide="ignore"):  # its search passes through epsilons whose delta is zero
        epsilon = dp_accounting.get_epsilon_gaussian(composed, delta, _ROOT_TOLERANCE)
    if sampling_rate < 1 and noise_multiplier >= _SMALLEST_SAMPLED_MULTIPLIER:
        epsilon = min(epsilon, _sampled_epsilon(noise_multiplier, steps, delta, sampling_rate))
    return float(epsilon) * (1 + 1e-9) + 2 * _ROOT_TOLERANCE


@lru_cache(maxsize=8)
def noise_for_budget(epsilon: float, steps: int, delta: float, sampling_rate: float = 1.0) -> float:
    """A noise multiplier, within 0.01% of the least, at which `epsilon_spent` is at most `epsilon`."""
    _require(1e-9 <= epsilon < math.inf, "epsilon must be finite and at least 1e-9")
    _require(steps > 0, "the number of steps must be positive")

    def suffices(multiplier: float) -> bool:
        return epsilon_spent(multiplier, steps, delta, sampling_rate) <= epsilon

    low, high = 0.0, 1.0
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1e-4 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _sampled_epsilon(noise_multiplier: float, steps: int, delta: float, sampling_rate: float) -> float:
    import dp_accounting

    # The grid scales with the range of one step's privacy loss, so small multipliers take no longer.
    loss_range = 0.5 / noise_multiplier**2 + 10 / noise_multiplier
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=loss_range / _LOSS_GRID_POINTS)
    step = dp_accounting.PoissonSampledDpEvent(sampling_rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    return float(accountant.compose(step, steps).get_epsilon(delta))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
