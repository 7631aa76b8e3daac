"""The authors' settings for MNIST. They change what the images are worth, never the privacy they keep."""

import math
from dataclasses import dataclass

import numpy as np

# At epsilon 1 and 10. The authors' thresholds are 0.7 and 0.2 of 4,000 teachers, under a sigma of 5,000
# and 800. Held in sigmas, they carry over to other numbers of teachers.
TOP_K_SHARES = (200 / 784, 300 / 784)
THRESHOLDS = (0.7 * 4000 / 5000, 0.2 * 4000 / 800)

CLIP = 1e-5  # of each pixel's gradient
PIXEL_STEP = 1e-3  # the generator regresses onto its image plus this times the agreed signs
LEARNING_RATE, BETAS = 1e-3, (0.5, 0.999)  # Adam's, for the generator and the teachers
INITIAL_DEVIATION = 0.02  # of every weight, as in DCGAN
KERNEL, STRIDE = 5, 2  # of every convolution


@dataclass(frozen=True)
class DataLensRecipe:
    """DataLens's sizes and numbers of steps."""

    shard_size: int = 15  # also the fakes in a step, each of which is one query
    steps: int = 150  # at which exact accounting gives the authors' sigmas, to within 3%
    first_teacher_steps: int = 10
    teacher_steps: int = 2  # for each later step of the generator
    teacher_width: int = 256  # of the dense layer, which holds nearly all of a teacher's weights
    latent_size: int = 50
    generator_width: int = 1024
    generator_channels: int = 128

    def top_k(self, epsilon: float, dimension: int) -> int:
        """The number of pixels that a teacher votes on, at that epsilon."""
        return max(1, round(_between(TOP_K_SHARES, epsilon) * dimension))

    def threshold(self, epsilon: float) -> float:
        """The least noisy tally that moves a pixel, in sigmas."""
        return _between(THRESHOLDS, epsilon)


def _between(published: tuple[float, float], epsilon: float) -> float:
    return float(np.interp(math.log10(epsilon), (0, 1), published))
