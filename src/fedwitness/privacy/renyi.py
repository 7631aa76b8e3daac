"""A privacy budget that can be spent in steps chosen along the way, by Opacus's Rényi analysis.

At one order, fixed beforehand, the Rényi costs of DP-SGD's steps add up, even if an adversary picks each
sampling rate, noise and number of steps after it has seen the earlier results (Feldman and Zrnic, 2021). The
tighter accountant in accounting.py needs all of those fixed in advance.
"""

import math
from bisect import bisect_left
from functools import lru_cache

# Opacus's binomial coefficients overflow soon after 1,000, and its series for fractions suits low orders.
ORDERS = (*(1 + k / 4 for k in range(1, 40)), *sorted({float(round(11 * 1.07**k)) for k in range(67)}))
SERIES_ERROR = 1e-11  # added to each step's cost: Opacus's series stops at terms of 1e-13
LEAST_NOISE, MOST_NOISE = 0.1, 1e4  # outside these multipliers, that series is imprecise or slow


def capacity(epsilon: float, delta: float, order: float) -> float:
    """Give the total cost at this order that is still (epsilon, delta)-private (Balle et al., 2020)."""
    return epsilon + math.log(delta * order) / (order - 1) - math.log1p(-1 / order)


@lru_cache(maxsize=64)
def noise_within(cost: float, rate: float, steps: int, order: float) -> float:
    """Give a noise multiplier, within 0.1% of the least, at which those steps cost at most `cost`.

    Each example joins each step with the chance `rate`. The result is infinite if no noise is enough.
    """
    from fedwitness.privacy._opacus import compute_rdp  # slow to import

    def suffices(noise: float) -> bool:
        one = float(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=order))
        return steps <= cost / (max(one, 0) + SERIES_ERROR)

    low, high = LEAST_NOISE, 1.0
    while not suffices(high):
        if high > MOST_NOISE:
            return math.inf
        low, high = high, 2 * high
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


@lru_cache(maxsize=8)
def best_order(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Give the order at which those steps need the least noise. Any other would be as private."""
    orders = [order for order in ORDERS if capacity(epsilon, delta, order) > 0]

    def noise(at: int) -> float:
        return noise_within(capacity(epsilon, delta, orders[at]), rate, steps, orders[at])

    # The noise falls with the order, and then rises.
    return orders[bisect_left(range(len(orders) - 1), True, key=lambda at: noise(at) < noise(at + 1))]
