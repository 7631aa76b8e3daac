"""What either method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.errors import InputError

# Round limits that keep time and memory within reach of one machine.
MAX_PIXELS = 128 * 128
MAX_CLASSES = 1000
MAX_OUTPUT_BYTES = 1 << 31
EPSILON_RANGE = (1e-3, 1e4)  # the same as privacy.epsilon takes


@dataclass(frozen=True, eq=False)
class Job:
    """The private images, the budget, and how many images to make."""

    images: Tensor  # uint8 NCHW; private, but for its shape
    labels: Tensor  # private
    classes: int
    epsilon: float
    delta: float
    count: int  # of images to make
    device: str
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        _check(self.images, self.labels, self.classes, self.epsilon, self.delta, self.count)


@dataclass(frozen=True)
class Guarantee:
    """The privacy spent by `queries` Gaussian releases of deviation `sigma` and sensitivity 2 sqrt(top_k)."""

    epsilon: float
    delta: float
    top_k: int
    sigma: float
    queries: int
    teachers: int


@dataclass(frozen=True, eq=False)
class Synthesis:
    """Synthetic images, their guarantee, and what may be wrong with them."""

    images: Tensor  # uint8 NCHW
    labels: Tensor  # the classes in turn, whatever their real frequencies
    guarantee: Guarantee
    absent_classes: list[int]  # left out, as their noisy counts could be zero
    mostly_noise: bool  # too few images a class for this epsilon
    unused_images: int  # too few to fill a further shard
    gain: float | None = None  # the accuracy over chance that its trial found, with noise


def _check(images: Tensor, labels: Tensor, classes: int, epsilon: float, delta: float, count: int) -> None:
    if images.ndim != 4 or images.dtype != torch.uint8 or not images.numel():
        raise InputError(
            f"Synthesis needs uint8 images shaped (N, C, H, W), not {images.dtype} {tuple(images.shape)}."
        )
    if images.shape[2] * images.shape[3] > MAX_PIXELS:
        raise InputError(
            f"The images are {images.shape[2]}x{images.shape[3]}, and synthesis takes at most "
            f"{MAX_PIXELS:,} pixels (128x128). Shrink them, as --size does."
        )
    if not 1 <= classes <= MAX_CLASSES:
        raise InputError(f"Synthesis takes 1 to {MAX_CLASSES} classes, numbered from 0, not {classes}.")
    if labels.shape != images.shape[:1] or labels.is_floating_point():
        raise InputError("Synthesis needs one whole-number label for each image.")
    if int(labels.min()) < 0 or int(labels.max()) >= classes:
        raise InputError(f"With {classes} classes, labels must run from 0 to {classes - 1}.")
    if not EPSILON_RANGE[0] <= epsilon <= EPSILON_RANGE[1]:
        raise InputError(f"epsilon must be from {EPSILON_RANGE[0]:g} to {EPSILON_RANGE[1]:g}, not {epsilon}.")
    if not 0 < delta < 1:
        raise InputError(f"delta must lie between 0 and 1, not {delta}.")
    if not 1 <= count <= (most := MAX_OUTPUT_BYTES // images[0].numel()):
        raise InputError(f"The count of images to make must be from 1 to {most:,} (2 GiB), not {count:,}.")
