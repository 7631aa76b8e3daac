"""The student: a small conditional DCGAN generator. It sees public labels and noisy tallies alone."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedwitness.privacy.synthesis.datalens.recipe import DataLensRecipe
from fedwitness.privacy.synthesis.variation import IMAGES_AT_ONCE, varied
from fedwitness.randomness import gaussian_noise, uniform_noise

INITIAL_DEVIATION = 0.02  # of every weight, as in DCGAN


class Generator(nn.Module):
    """Two dense layers and two convolutions, each also given the label.

    It draws at half the resolution, where each value gets the mean of four pixels' noise.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, recipe: DataLensRecipe) -> None:
        super().__init__()
        self._shape, self._classes, self._recipe = shape, classes, recipe
        width, channels = recipe.generator_width, recipe.generator_channels
        coarse = (channels, *(math.ceil(side / 4) for side in shape[1:]))
        # Batches are always normalised by their own statistics, as in the authors' code.
        self.stages = nn.ModuleList(
            [
                nn.Sequential(
                    nn.Linear(recipe.latent_size + classes, width),
                    nn.BatchNorm1d(width, track_running_stats=False),
                    nn.ReLU(),
                ),
                nn.Sequential(
                    nn.Linear(width + classes, math.prod(coarse)),
                    nn.BatchNorm1d(math.prod(coarse), track_running_stats=False),
                    nn.ReLU(),
                    nn.Unflatten(1, coarse),
                    nn.Upsample(scale_factor=2),
                ),
                nn.Sequential(
                    nn.Conv2d(channels + classes, channels, 3, padding=1),
                    nn.BatchNorm2d(channels, track_running_stats=False),
                    nn.ReLU(),
                ),
                nn.Sequential(
                    nn.Conv2d(channels + classes, shape[0], 3, padding=1),
                    nn.Upsample(scale_factor=2, mode="bilinear"),
                    nn.Sigmoid(),
                ),
            ]
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                layer.weight.data = gaussian_noise(layer.weight.shape, INITIAL_DEVIATION)
                nn.init.zeros_(layer.bias)

    def latents(self, count: int) -> Tensor:
        """`count` fresh latent vectors for each class, uniform in [-1, 1]."""
        latents = 2 * uniform_noise([count, self._classes, self._recipe.latent_size]) - 1
        return latents.to(next(self.parameters()).device)

    def forward(self, latents: Tensor) -> Tensor:
        """Images in [0, 1], shaped (count, classes, C, H, W)."""
        x = latents.flatten(0, 1)
        hot = one_hot(torch.arange(len(x)) % self._classes, self._classes).to(x)
        for stage in self.stages:
            planes = hot if x.ndim == 2 else hot[..., None, None].expand(-1, -1, *x.shape[2:])
            x = stage(torch.cat([x, planes], 1))
        return x[..., : self._shape[1], : self._shape[2]].unflatten(0, latents.shape[:2])

    @torch.no_grad()
    def draw(self, count: int) -> Tensor:
        """uint8 images on the CPU, of the classes in turn."""
        images = torch.empty((count, *self._shape), dtype=torch.uint8)
        each = math.ceil(IMAGES_AT_ONCE / self._classes)
        for part in images.split(each * self._classes):
            # A whole batch even at the end: a few images alone would be normalised differently.
            batch = self(self.latents(each)).flatten(0, 1)[: len(part)].cpu()
            part.copy_(varied(batch, self._recipe.warp, self._recipe.grain))
        return images
