"""The method's tuning. It changes what the images are worth, never the privacy they keep.

The values are tuned on MNIST and Fashion-MNIST, by the last 10,000 training images.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DataLensRecipe:
    """DataLens's sizes, steps and rendering."""

    # Voting
    shard_size: int = 15  # the paper's
    teacher_width: int = 32  # gates, by which a teacher tells which images are like a fake
    locality: int = 4  # the power of that likeness. At 0 a teacher is linear, and teaches only means.
    top_k_share: float = 300 / 784  # the paper's for MNIST at epsilon 10
    steps: int = 40
    fakes: int = 30  # in a step, rounded up to the same number of each class. Each is one query.
    # Learning
    threshold: float = 0.0  # if above 0, only the signs of tallies of this many sigmas count
    step: float = 2.0  # in pixel values, for a unanimous vote
    decay: float = 0.05  # the step is divided by 1 + this times the steps taken
    replays: int = 10  # steps of Adam on each step's tallies
    averaged_steps: int = 8  # the last ones, over which the generator's weights are averaged
    latent_size: int = 8
    generator_width: int = 64
    generator_channels: int = 16
    # Drawing
    warp: float = 0.03  # of the image's side
    grain: float = 0.2

    def queries(self, classes: int) -> int:
        """The number of fakes that are voted on in all steps."""
        return self.steps * math.ceil(self.fakes / classes) * classes
