"""The training loop and its accounting. Private data crosses to the generator in one line, under noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.privacy.accounting import epsilon_spent, noise_for_budget
from fedwitness.privacy.synthesis.basis import Basis
from fedwitness.privacy.synthesis.generator import Generator
from fedwitness.privacy.synthesis.query import Ballot, Estimate, Query
from fedwitness.privacy.synthesis.recipe import Recipe
from fedwitness.privacy.synthesis.rendering import render
from fedwitness.privacy.synthesis.teachers import Teachers
from fedwitness.privacy.topagg import noisy_tally, sensitivity

# Round limits that keep time and memory within reach of one machine.
MAX_PIXELS = 128 * 128
MAX_CLASSES = 1000
MAX_OUTPUT_BYTES = 1 << 31
MAX_FAKES = 256  # for each class
EPSILON_RANGE = (1e-3, 1e4)  # the same as privacy.epsilon takes
FEWEST_VOTERS_PER_FAKE = 10  # a chosen floor, so that a fake is a mean of several images even without noise


@dataclass(frozen=True)
class Guarantee:
    """`queries` Gaussian releases of deviation `sigma`, each of sensitivity 2 sqrt(top_k), cost `epsilon`."""

    epsilon: float
    delta: float
    top_k: int
    sigma: float
    queries: int
    teachers: int


@dataclass(frozen=True, eq=False)
class Synthesis:
    images: Tensor  # uint8 NCHW
    labels: Tensor  # the classes in turn, whatever their real frequencies
    guarantee: Guarantee
    absent_classes: list[int]  # left out, as their noisy counts could be zero
    mostly_noise: bool  # too few images a class for this epsilon


def synthesize(
    images: Tensor,
    labels: Tensor,
    classes: int,
    epsilon: float,
    delta: float = 1e-5,
    *,
    count: int | None = None,
    device: str = "cpu",
    progress: Callable[[str], None] = lambda text: None,
    recipe: Recipe | None = None,
) -> Synthesis:
    """`count` labelled images, (epsilon, delta)-private towards replacing one of `images` and its label.

    `images` is uint8 NCHW. Its shape and `classes` are public. Each call spends the budget anew.
    """
    recipe = recipe or Recipe()
    count = max(len(images), classes) if count is None else count
    _check(images, labels, classes, epsilon, delta, count)
    basis = Basis(tuple(images.shape[1:]), recipe.dimension)
    ballot = Ballot(len(basis), math.ceil(recipe.top_k_share * len(basis)))
    queries = sum(queries for _, queries in recipe.stages)
    multiplier = noise_for_budget(epsilon, queries, delta)
    sigma = multiplier * sensitivity(ballot.top_k)

    teachers = Teachers(images, labels.long(), basis, recipe.shard_size, device)
    generator = Generator(basis, classes, teachers.count, recipe)
    voters_per_fake = max(FEWEST_VOTERS_PER_FAKE, recipe.voters_per_fake * multiplier / math.sqrt(queries))
    affordable_fakes = teachers.count / classes / voters_per_fake
    asked = 0
    for share, stage_queries in recipe.stages:
        generator.grow(round(share * min(affordable_fakes, MAX_FAKES)))
        for _ in range(stage_queries):
            query = Query(ballot, generator.fakes, generator.reach)
            released = noisy_tally(teachers.vote(query), query.size, sigma)
            generator.learn(query.read(released, sigma, recipe.threshold))
            asked += 1
            progress(f"query {asked} of {queries}")

    spent = epsilon_spent(multiplier, asked, delta)
    guarantee = Guarantee(spent, delta, ballot.top_k, sigma, asked, teachers.count)
    absent = _absent(generator.class_sizes, teachers.count / classes)
    present = (~absent).nonzero()[:, 0]
    made = present[torch.arange(count) % len(present)]
    absent_classes = absent.nonzero()[:, 0].tolist()
    return Synthesis(render(generator, made, recipe), made, guarantee, absent_classes, affordable_fakes < 0.5)


def _absent(sizes: Estimate, even_share: float) -> Tensor:
    """Classes that may well be empty and are clearly under an even share. The largest never is."""
    margin = 4 * math.sqrt(sizes.variance)
    return sizes.value < min(margin, even_share - margin, float(sizes.value.max()))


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
