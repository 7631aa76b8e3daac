"""The method's tuning. It changes what the images are worth, never the privacy they keep.

The values are tuned on MNIST and Fashion-MNIST, by the last 10,000 training images.
"""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DataLensRecipe:
    """DataLens's sizes, steps and rendering."""

    # Voting
    shard_size: int = 15  # the paper's
    teacher_width: int = 32  # gates, by which a teacher tells which images are like a fake
    locality: int = 4  # the power of that likeness. At 0 a teacher is linear, and teaches only means.
    top_k_share: float = 300 / 784  # the paper's for MNIST at epsilon 10
    # At epsilon 1 or less, and at 10 or more. Under much noise, further steps only learn the noise.
    steps: tuple[int, int] = (16, 48)
    fakes: int = 30  # in a step, rounded up to the same number of each class. Each is one query.
    # Learning
    threshold: float = 0.0  # if above 0, only the signs of tallies of this many sigmas count
    step: float = 2.0  # in pixel values, for a unanimous vote
    decay: float = 1.5  # the step ends at 1 / (1 + this) of its size
    replays: int = 10  # steps of Adam on each step's tallies
    averaged_share: float = 0.25  # the last steps, over which the generator's weights are averaged
    latent_size: int = 8
    generator_width: int = 64
    generator_channels: int = 16
    # Drawing
    warp: float = 0.03  # of the image's side
    grain: float = 0.2

    def fakes_per_class(self, classes: int) -> int:
        """The number of each class's fakes in a step."""
        return math.ceil(self.fakes / classes)

    def queries(self, epsilon: float, classes: int) -> int:
        """The number of fakes that are voted on in all steps."""
        steps = round(float(np.interp(math.log10(epsilon), (0, 1), self.steps)))
        return steps * self.fakes_per_class(classes) * classes
