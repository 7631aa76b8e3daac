"""Any torch classifier will do. It takes float32 NCHW images in [0, 1] and returns class scores."""

from torch import nn


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 12, 3, stride=2, padding=1),
        nn.GroupNorm(4, 12),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(12 * 14 * 14, 96),
        nn.GELU(),
        nn.Linear(96, 10),
    )
