"""Shannon's limits on what an update can tell of a code, when others see it only through white noise."""

import torch
from torch import Tensor


def capacity(energy: float, sizes: Tensor, noises: Tensor) -> float:
    """Twice the information, in nats, that an update of squared norm `energy` can carry.

    Tensor i has `sizes[i]` values, each seen with noise of variance `noises[i]`. The update does best by
    filling the quietest tensors up to a common level.
    """
    noises, order = noises.clamp(min=1e-300).sort()
    sizes = sizes[order]
    level = ((energy + (sizes * noises).cumsum(0)) / sizes.cumsum(0)).min()
    return float(sizes @ (level / noises).clamp(min=1).log())


def values_learnt(capacities: Tensor, hidden: Tensor) -> Tensor:
    """The squared score that such information buys on `hidden` Gaussian values (rate-distortion)."""
    return -hidden * torch.expm1(-capacities / hidden.clamp(min=1))
