"""The authors' settings for MNIST at epsilon 1."""

from dataclasses import dataclass

EPSILON, DELTA = 1.0, 1e-5
TOP_K = 200
THRESHOLD = 0.7 * 4000 / 5000  # in sigmas: 0.7 of 4,000 teachers, under a sigma of 5,000
CLIP = 1e-5  # of each pixel's gradient
PIXEL_STEP = 1e-3  # the generator regresses onto its image plus this times the agreed signs
LEARNING_RATE, BETAS = 1e-3, (0.5, 0.999)  # Adam's, for the generator and the teachers
INITIAL_DEVIATION = 0.02  # of every weight, as in DCGAN
KERNEL, STRIDE = 5, 2  # of every convolution
SHARD_SIZE = 15  # also the fakes in a step, each of which is one query


@dataclass(frozen=True)
class Sizes:
    """The networks' sizes and numbers of steps."""

    steps: int = 150  # at which exact accounting gives the authors' sigma. Theirs allows 86.
    first_teacher_steps: int = 10
    teacher_steps: int = 2  # for each later step of the generator
    teacher_width: int = 256
    latent_size: int = 50
    generator_width: int = 1024
    generator_channels: int = 128
