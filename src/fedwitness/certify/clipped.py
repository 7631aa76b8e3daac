"""How far clients that do anything at all can move one weighted mean of clipped updates."""

from collections.abc import Sequence

import numpy as np


def largest_shifts(
    weights: Sequence[float], weight_limit: float, update_norm: float, update_clip: float
) -> np.ndarray:
    """The bound for 0, 1, ... malicious clients, while at least one is honest.

    `weights` and the longest `update_norm` are those recorded. A malicious client may send any update,
    claim any weight up to `weight_limit`, or stay silent.
    """
    honest = np.cumsum(np.sort(weights))[::-1]
    malicious = np.arange(len(weights)) * weight_limit
    return malicious / (malicious + honest) * (update_clip + min(update_norm, update_clip))
