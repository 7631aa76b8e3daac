"""DataLens's loop: the teachers learn to tell the fakes, and the generator follows their noisy votes."""

import math

import torch

from fedwitness.errors import InputError
from fedwitness.privacy.synthesis.datalens.generator import Generator
from fedwitness.privacy.synthesis.datalens.recipe import BETAS, LEARNING_RATE, PIXEL_STEP, DataLensRecipe
from fedwitness.privacy.synthesis.datalens.teachers import Teachers
from fedwitness.privacy.synthesis.job import Job, Synthesis
from fedwitness.privacy.synthesis.release import Releases
from fedwitness.privacy.topagg import agreed_signs

MAX_CLASSES = 100  # each step draws its fakes in every class
# Sigmas that all of a class's queries would add up to, were the teachers unanimous. At epsilon 0.6, where
# the paper's accuracy is 42%, it has 5.5.
LEAST_SIGNAL = 5.0


@torch.enable_grad()
def train_datalens(job: Job, recipe: DataLensRecipe) -> Synthesis:
    """Train a generator by DataLens within the job's budget, and draw its images."""
    batch, shape, device = recipe.shard_size, tuple(job.images.shape[1:]), torch.device(job.device)
    if len(job.images) < batch:
        raise InputError(f"A DataLens teacher needs {batch} images, and there are {len(job.images)}.")
    if job.classes > MAX_CLASSES:
        raise InputError(f"DataLens takes up to {MAX_CLASSES} classes, not {job.classes}.")
    teachers = Teachers(job.images, job.labels.long(), job.classes, recipe, device)
    top_k = recipe.top_k(job.epsilon, math.prod(shape))
    releases = Releases(job.epsilon, job.delta, recipe.steps * batch, top_k, teachers.count)
    level = recipe.threshold(job.epsilon) * releases.sigma

    generator = Generator(shape, job.classes, recipe).to(device)
    optimizer = torch.optim.Adam(generator.parameters(), LEARNING_RATE, BETAS, fused=True)
    for step in range(recipe.steps):
        latents = generator.latents(batch)
        lessons = recipe.teacher_steps if step else recipe.first_teacher_steps
        teachers.learn(generator.in_every_class(latents), lessons)
        labels = torch.arange(step * batch, (step + 1) * batch) % job.classes
        fakes = generator(latents, labels)
        released = releases.release(teachers.vote(fakes, labels, top_k), math.prod(shape))
        targets = fakes.detach() + PIXEL_STEP * agreed_signs(released, level).view_as(fakes)
        (fakes - targets).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        job.progress(f"query {releases.asked} of {releases.queries}")

    signal = teachers.count * math.sqrt(releases.queries / job.classes) / releases.sigma
    return Synthesis(
        generator.draw(job.count),
        torch.arange(job.count) % job.classes,
        releases.guarantee,
        absent_classes=[],  # no class is counted
        mostly_noise=signal < LEAST_SIGNAL,
        unused_images=len(job.images) % batch,
    )
