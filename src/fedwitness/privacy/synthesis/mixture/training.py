"""The mixture's loop of queries."""

import math

import torch
from torch import Tensor

from fedwitness.privacy.synthesis.job import Job, Synthesis
from fedwitness.privacy.synthesis.mixture.basis import Basis
from fedwitness.privacy.synthesis.mixture.generator import Generator
from fedwitness.privacy.synthesis.mixture.query import Ballot, Estimate, Query
from fedwitness.privacy.synthesis.mixture.recipe import MixtureRecipe
from fedwitness.privacy.synthesis.mixture.rendering import render
from fedwitness.privacy.synthesis.mixture.teachers import Teachers
from fedwitness.privacy.synthesis.release import Releases

MAX_FAKES = 256  # for each class; bounds time and memory
FEWEST_VOTERS_PER_FAKE = 10  # a chosen floor, so that a fake is a mean of several images even without noise


def fit_mixture(job: Job, recipe: MixtureRecipe) -> Synthesis:
    """Fit the mixture within the job's budget, and draw its images."""
    basis = Basis(tuple(job.images.shape[1:]), recipe.dimension)
    ballot = Ballot(len(basis), math.ceil(recipe.top_k_share * len(basis)))
    teachers = Teachers(job.images, job.labels.long(), basis, recipe.shard_size, job.device)
    queries = sum(queries for _, queries in recipe.stages)
    releases = Releases(job.epsilon, job.delta, queries, ballot.top_k, teachers.count)

    generator = Generator(basis, job.classes, teachers.count, recipe)
    voters_per_fake = recipe.voters_per_fake * releases.multiplier / math.sqrt(queries)
    affordable_fakes = teachers.count / job.classes / max(FEWEST_VOTERS_PER_FAKE, voters_per_fake)
    for share, stage_queries in recipe.stages:
        generator.grow(round(share * min(affordable_fakes, MAX_FAKES)))
        for _ in range(stage_queries):
            query = Query(ballot, generator.fakes, generator.reach)
            released = releases.release(teachers.vote(query), query.size)
            generator.learn(query.read(released, releases.sigma, recipe.threshold))
            job.progress(f"query {releases.asked} of {queries}")

    absent = _absent(generator.class_sizes, teachers.count / job.classes)
    present = (~absent).nonzero()[:, 0]
    made = present[torch.arange(job.count) % len(present)]
    return Synthesis(
        render(generator, made, recipe),
        made,
        releases.guarantee,
        absent_classes=absent.nonzero()[:, 0].tolist(),
        mostly_noise=affordable_fakes < 0.5,
        unused_images=len(job.images) % recipe.shard_size,
    )


def _absent(sizes: Estimate, even_share: float) -> Tensor:
    """Classes that may well be empty and are clearly under an even share. The largest never is."""
    margin = 4 * math.sqrt(sizes.variance)
    return sizes.value < min(margin, even_share - margin, float(sizes.value.max()))
