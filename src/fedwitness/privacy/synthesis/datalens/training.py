"""DataLens's loop: the teachers vote on how to change each fake, and the generator follows their tallies."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from fedwitness.errors import InputError
from fedwitness.privacy.synthesis.datalens.generator import Generator
from fedwitness.privacy.synthesis.datalens.recipe import DataLensRecipe
from fedwitness.privacy.synthesis.datalens.teachers import Teachers
from fedwitness.privacy.synthesis.job import Job, Synthesis
from fedwitness.privacy.synthesis.release import Releases
from fedwitness.privacy.synthesis.shards import deal
from fedwitness.privacy.topagg import agreed_signs

MAX_CLASSES = 100  # each step has queries in every class
LEARNING_RATE, BETAS = 5e-3, (0.5, 0.999)  # Adam's: a tuned rate, and DCGAN's moments
CALM_NOISE = 0.5  # tuned: with more noise than this in a mean vote, steps shrink in proportion
# Sigmas that all of a class's queries would add up to, were the teachers unanimous. MNIST has 10 at
# epsilon 1. With a quarter of that, about half of its test images are still told right.
LEAST_SIGNAL = 2.5


def train_datalens(job: Job, recipe: DataLensRecipe) -> Synthesis:
    """Train a generator by DataLens within the job's budget, and draw its images."""
    if len(job.images) < recipe.shard_size:
        raise InputError(
            f"A DataLens teacher needs {recipe.shard_size} images, and there are {len(job.images)}."
        )
    if job.classes > MAX_CLASSES:
        raise InputError(f"DataLens takes up to {MAX_CLASSES} classes, not {job.classes}.")
    shards = deal(len(job.images), recipe.shard_size)
    teachers = Teachers(job.images[shards].to(job.device), job.labels[shards].to(job.device), recipe)
    queries = recipe.queries(job.epsilon, job.classes)
    releases = Releases(job.epsilon, job.delta, queries, teachers.top_k, teachers.count)
    generator = teach(teachers, releases, job.classes, recipe, job.progress)
    signal = teachers.count * math.sqrt(queries / job.classes) / releases.sigma
    return Synthesis(
        generator.draw(job.count),
        torch.arange(job.count) % job.classes,
        releases.guarantee,
        absent_classes=[],  # no class is counted
        mostly_noise=signal < LEAST_SIGNAL,
        unused_images=len(job.images) % recipe.shard_size,
    )


@torch.enable_grad()
def teach(
    teachers: Teachers,
    releases: Releases,
    classes: int,
    recipe: DataLensRecipe,
    progress: Callable[[str], None],
) -> Generator:
    """A new generator, which has learnt from all the tallies that `releases` pays for."""
    generator = Generator(teachers.shape, classes, recipe).to(teachers.device)
    averaged = AveragedModel(generator)
    optimizer = torch.optim.Adam(generator.parameters(), LEARNING_RATE, BETAS, fused=True)
    noise = releases.sigma / teachers.count
    while (done := releases.asked / releases.queries) < 1:
        latents = generator.latents(recipe.fakes_per_class(classes))
        with torch.no_grad():
            fakes, rivals = generator(latents), generator(generator.latents(recipe.shard_size))
        moves = _mean_votes(teachers, releases, rivals, fakes)
        if recipe.threshold:
            moves = noise * agreed_signs(moves, recipe.threshold * noise)
        targets = fakes + recipe.step / (1 + recipe.decay * done) / math.hypot(1, noise / CALM_NOISE) * moves
        for _ in range(recipe.replays):  # a released tally may be used any number of times, at no cost
            optimizer.zero_grad()
            (generator(latents) - targets).square().sum().backward()
            optimizer.step()
        if releases.asked > (1 - recipe.averaged_share) * releases.queries:
            averaged.update_parameters(generator)
        progress(f"query {releases.asked} of {releases.queries}")
    generator.load_state_dict(averaged.module.state_dict())
    return generator


def _mean_votes(teachers: Teachers, releases: Releases, rivals: Tensor, fakes: Tensor) -> Tensor:
    """The noisy mean vote on each pixel of `fakes`, which are shaped (count, classes, C, H, W)."""
    tallies = torch.empty_like(fakes)
    for label in range(fakes.shape[1]):
        for row, votes in enumerate(teachers.votes(label, rivals[:, label], fakes[:, label])):
            tallies[row, label] = releases.release(votes, math.prod(teachers.shape)).view(teachers.shape)
    return tallies / teachers.count
