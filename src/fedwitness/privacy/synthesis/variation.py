"""The small variations that any real image has, and that voting averages away. They use no private data."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from fedwitness.randomness import gaussian_noise, uniform_noise

IMAGES_AT_ONCE = 256  # only bounds memory
WARP_KNOTS = 4  # a side: few, so that the warp is smooth


def varied(images: Tensor, warp: float, grain: float) -> Tensor:
    """NCHW images in [0, 1] as uint8, each with a random warp and grain of its own."""
    return (255 * _grain(_warp(images, warp), grain)).round().to(torch.uint8)


def _warp(images: Tensor, strength: float) -> Tensor:
    knots = gaussian_noise([len(images), 2, WARP_KNOTS, WARP_KNOTS], 2 * strength)  # the grid spans 2
    shifts = interpolate(knots, images.shape[2:], mode="bicubic", align_corners=True).permute(0, 2, 3, 1)
    grid = affine_grid(torch.eye(2, 3)[None], [1, *images.shape[1:]], align_corners=False)
    return grid_sample(images, grid + shifts, padding_mode="border", align_corners=False).clamp(0, 1)


def _grain(images: Tensor, strength: float) -> Tensor:
    """Add pixel noise. Voting averages texture away, and a model trained without any fails on real images."""
    amount = 2 * strength * uniform_noise([len(images), 1, 1, 1]) * (images * (1 - images)).sqrt()
    return (images + amount * gaussian_noise([len(images), 1, *images.shape[2:]], 1)).clamp(0, 1)
