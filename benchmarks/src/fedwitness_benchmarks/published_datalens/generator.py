"""The student: a conditional DCGAN generator. It sees public labels and agreed signs, and nothing else."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedwitness.randomness import gaussian_noise, uniform_noise
from fedwitness_benchmarks.published_datalens.settings import INITIAL_DEVIATION, KERNEL, STRIDE, Sizes

IMAGES_AT_ONCE = 256  # only bounds memory


class Generator(nn.Module):
    """Two dense layers and two transposed convolutions, each also given the label."""

    def __init__(self, shape: tuple[int, ...], classes: int, sizes: Sizes) -> None:
        super().__init__()
        self.shape, self.classes, self._latent_size = shape, classes, sizes.latent_size
        width, channels = sizes.generator_width, sizes.generator_channels
        coarse = (channels, *(math.ceil(side / STRIDE**2) for side in shape[1:]))
        # Batches are always normalised by their own statistics, as in the authors' code.
        self.stages = nn.ModuleList(
            [
                nn.Sequential(
                    nn.Linear(sizes.latent_size + classes, width),
                    nn.BatchNorm1d(width, track_running_stats=False),
                    nn.ReLU(),
                ),
                nn.Sequential(
                    nn.Linear(width + classes, math.prod(coarse)),
                    nn.BatchNorm1d(math.prod(coarse), track_running_stats=False),
                    nn.ReLU(),
                    nn.Unflatten(1, coarse),
                ),
                nn.Sequential(
                    _doubling(channels + classes, channels),
                    nn.BatchNorm2d(channels, track_running_stats=False),
                    nn.ReLU(),
                ),
                nn.Sequential(_doubling(channels + classes, shape[0]), nn.Sigmoid()),
            ]
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.ConvTranspose2d) and layer.bias is not None:
                layer.weight.data = gaussian_noise(layer.weight.shape, INITIAL_DEVIATION)
                nn.init.zeros_(layer.bias)

    def latents(self, count: int) -> Tensor:
        """`count` fresh latent vectors, uniform in [-1, 1]."""
        return (2 * uniform_noise([count, self._latent_size]) - 1).to(next(self.parameters()).device)

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        """NCHW images in [0, 1]."""
        x, hot = latents, one_hot(labels, self.classes).to(latents)
        for stage in self.stages:
            planes = hot if x.ndim == 2 else hot[..., None, None].expand(-1, -1, *x.shape[2:])
            x = stage(torch.cat([x, planes], 1))
        return x[..., : self.shape[1], : self.shape[2]]

    @torch.no_grad()
    def in_every_class(self, latents: Tensor) -> Tensor:
        """Images shaped (latents, classes, C, H, W)."""
        labels = torch.arange(self.classes).repeat(len(latents))
        return self(latents.repeat_interleave(self.classes, 0), labels).unflatten(0, (-1, self.classes))

    @torch.no_grad()
    def draw(self, count: int) -> Tensor:
        """uint8 images on the CPU, of the classes in turn."""
        images = torch.empty((count, *self.shape), dtype=torch.uint8)
        for start in range(0, count, IMAGES_AT_ONCE):
            # A whole batch even at the end: a few images alone would be normalised differently.
            labels = torch.arange(start, start + IMAGES_AT_ONCE) % self.classes
            batch = (255 * self(self.latents(IMAGES_AT_ONCE), labels)).round().to(torch.uint8)
            images[start : start + IMAGES_AT_ONCE] = batch[: count - start]
        return images


def _doubling(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, KERNEL, STRIDE, KERNEL // 2, output_padding=STRIDE - 1)
