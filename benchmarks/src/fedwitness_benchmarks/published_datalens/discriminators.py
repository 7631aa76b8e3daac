"""Many conditional DCGAN discriminators, run together as batched matrix products.

The first axis of every weight and activation is the teacher, and no operation mixes along it.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, leaky_relu, pad

from fedwitness_benchmarks.published_datalens.settings import INITIAL_DEVIATION, KERNEL, STRIDE

# The authors' network for ten classes.
EXTRA_FIRST_CHANNELS = 10  # beyond the image's own
SECOND_CHANNELS = 42
LEAK = 0.2


def weight_shapes(shape: tuple[int, ...], classes: int, width: int) -> dict[str, tuple[int, ...]]:
    """One teacher's tensors. A layer's `_label` holds its weights for the one-hot label among its inputs."""
    first, taps = shape[0] + EXTRA_FIRST_CHANNELS, KERNEL**2
    features = SECOND_CHANNELS * math.prod(math.ceil(side / STRIDE**2) for side in shape[1:])
    return {
        "first": (first, shape[0] * taps),
        "first_label": (first * taps, classes),
        "first_shift": (first,),
        "second": (SECOND_CHANNELS, first * taps),
        "second_label": (SECOND_CHANNELS * taps, classes),
        "second_gain": (SECOND_CHANNELS,),
        "second_shift": (SECOND_CHANNELS,),
        "dense": (width, features),
        "dense_label": (width, classes),
        "dense_gain": (width,),
        "dense_shift": (width,),
        "head": (1, width),
        "head_label": (1, classes),
        "head_shift": (1,),
    }


class Discriminators(nn.Module):
    """`count` discriminators, whose weights are stacked along the first axis."""

    def __init__(
        self, count: int, shapes: dict[str, tuple[int, ...]], coins: torch.Generator, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterDict()
        for name, shape in shapes.items():
            values = torch.zeros((count, *shape), device=coins.device, dtype=dtype)
            if len(shape) == 2:
                values.normal_(std=INITIAL_DEVIATION, generator=coins)
            self.weights[name] = nn.Parameter(values)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Each teacher's logits for "real", shaped (teachers, batches, N).

        `images` is (teachers, C, batches, H, W, N), and each batch is normalised by its own statistics.
        `labels` is one-hot, (teachers, classes, N), and the same for all batches.
        """
        weights = self.weights
        x = self._convolve("first", images, labels)
        x = leaky_relu(x + weights["first_shift"][..., None, None, None, None], LEAK)
        x = self._activate("second", self._convolve("second", x, labels))
        x = self._activate("dense", self._connect("dense", x.movedim(2, 4).flatten(1, 3), labels))
        return self._connect("head", x, labels)[:, 0] + weights["head_shift"][..., None]

    def _convolve(self, name: str, x: Tensor, labels: Tensor) -> Tensor:
        patches = _patches(x)
        y = self.weights[name] @ patches.reshape(len(x), x.shape[1] * KERNEL**2, -1)
        y = y.unflatten(2, patches.shape[4:])
        # The label's planes are constant, so a pixel gets the sum of the taps that lie inside the image.
        inside = _patches(x.new_ones((1, 1, 1, *x.shape[3:5], 1))).reshape(KERNEL**2, -1)
        taps = (self.weights[f"{name}_label"] @ labels).unflatten(1, (-1, KERNEL**2))
        return y + (taps.mT.contiguous() @ inside).mT.unflatten(2, (1, *y.shape[3:5]))

    def _connect(self, name: str, x: Tensor, labels: Tensor) -> Tensor:
        y = (self.weights[name] @ x.flatten(2)).unflatten(2, x.shape[2:])
        return y + (self.weights[f"{name}_label"] @ labels)[:, :, None]

    def _activate(self, name: str, x: Tensor) -> Tensor:
        """Batch normalisation, whose statistics never leave one teacher's batch, and the leaky ReLU."""
        along_channels = (*x.shape[:2], *[1] * (x.ndim - 2))
        # The gain is kept as its distance from 1, where bfloat16 can still hold one step of Adam.
        gain, shift = (self.weights[f"{name}_{part}"].view(along_channels) for part in ("gain", "shift"))
        return leaky_relu(torch.addcmul(shift, layer_norm(x, x.shape[3:]), 1 + gain), LEAK)


def _patches(x: Tensor) -> Tensor:
    """What a convolution sees: (teachers, C, KERNEL, KERNEL, batches, rows, columns, N)."""
    padded = pad(x, [0, 0, *[KERNEL // 2] * 4])
    return padded.unfold(3, KERNEL, STRIDE).unfold(4, KERNEL, STRIDE).permute(0, 1, 6, 7, 2, 3, 4, 5)
