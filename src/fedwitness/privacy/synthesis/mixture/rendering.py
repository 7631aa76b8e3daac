"""From the generator's coefficients to pictures."""

import torch
from torch import Tensor

from fedwitness.privacy.synthesis.mixture.generator import Generator
from fedwitness.privacy.synthesis.mixture.recipe import MixtureRecipe
from fedwitness.privacy.synthesis.variation import IMAGES_AT_ONCE, varied
from fedwitness.randomness import uniform_noise


def render(generator: Generator, labels: Tensor, recipe: MixtureRecipe) -> Tensor:
    """A uint8 NCHW image for each label."""
    images = torch.empty((len(labels), *generator.basis.shape), dtype=torch.uint8)
    for label in labels.unique().tolist():
        rows = (labels == label).nonzero()[:, 0]
        rows = rows[uniform_noise(rows.shape).argsort()]  # draws come sorted by mixture component
        drawn = generator.draw(label, len(rows), recipe.spread)
        for where, coefficients in zip(rows.split(IMAGES_AT_ONCE), drawn.split(IMAGES_AT_ONCE), strict=True):
            images[where] = varied(generator.basis.decode(coefficients), recipe.warp, recipe.grain)
    return images
