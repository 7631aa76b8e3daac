"""CRFL's Theorem 1 and Corollary 1 (Xie et al., 2021), as published.

An attacker's effect is p * gamma * tau * eta * q / n: its share of the aggregate, its scale, its local
steps, its learning rate and the poisoned share of each batch.
docs/explanation/certificates.md lists the gaps in those results.
"""

import math
from collections.abc import Sequence

import numpy as np

_ROUNDING = 1e-12  # far more than float64's error, and always taken against the claim


def data_lipschitz(rho: float) -> float:
    """The paper's L_Z for softmax regression. It holds only for inputs of norm at most 1."""
    return math.sqrt(2 + 2 * rho + rho**2)


def contraction(rho: float | None, sigma: float) -> float:
    """By how much one later round of clipping and noise shrinks the divergence: 2 Phi(rho / sigma) - 1."""
    return 1.0 if rho is None or sigma == 0 else math.erf(rho / sigma / math.sqrt(2))


def divergences(
    effects: Sequence[float] | np.ndarray, lipschitz: float, sigma: float, later_contraction: float
) -> np.ndarray:
    """Theorem 1's bound on the KL divergence for triggers of norm 1, if the first 1, 2, ... clients attack.

    It grows with the square of the trigger's norm. `sigma` is the noise of the attacked round.
    """
    attackers = np.arange(1, len(effects) + 1)
    if sigma == 0:
        return np.full(len(effects), np.inf)
    return 2 * attackers * np.cumsum(np.square(effects)) * (lipschitz / sigma) ** 2 * later_contraction


def divergence_budget(top: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """The KL divergence below which the smoothed class stays. Zero where the bounds overlap."""
    gap = np.maximum(top - rival, 0) / (np.sqrt(top) + np.sqrt(rival))  # sqrt(top) - sqrt(rival), stably
    return -np.log1p(-(gap**2)) * (1 - _ROUNDING)


def radius(budget: np.ndarray, divergence: float) -> np.ndarray:
    """Give Corollary 1's radius, from the divergence for triggers of norm 1."""
    return np.sqrt(budget / max(divergence, 1e-300))
