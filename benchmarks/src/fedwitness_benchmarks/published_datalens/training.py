"""The authors' loop, and the way that they deal the images."""

import math

import torch
from torch import Tensor

from fedwitness.data import Dataset
from fedwitness.privacy.synthesis.release import Releases
from fedwitness.privacy.topagg import agreed_signs
from fedwitness.tensors import pick_device
from fedwitness_benchmarks.published_datalens import settings
from fedwitness_benchmarks.published_datalens.generator import Generator
from fedwitness_benchmarks.published_datalens.teachers import Teachers


class SampledReleases(Releases):
    """Releases from some of `data`'s teachers, with noise cut to match. Epsilon is true only for all."""

    def __init__(self, data: Dataset, queries: int, top_k: int, teachers: int) -> None:
        super().__init__(settings.EPSILON, settings.DELTA, queries, top_k, teachers)
        self.sigma *= teachers / (len(data.y_train) // settings.SHARD_SIZE)


def balanced_shards(labels: Tensor) -> Tensor:
    """Rows of image numbers that take the classes in turn, and start a class again when it runs out.

    One changed label changes many of them, and some images are in two.
    """
    turns = torch.arange(math.ceil(len(labels) / len(labels.unique())))
    members = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    dealt = torch.stack([own[turns % len(own)] for own in members], 1).flatten()
    return dealt[: len(labels) - len(labels) % settings.SHARD_SIZE].view(-1, settings.SHARD_SIZE)


def train_published(data: Dataset, shards: Tensor, sizes: settings.Sizes, share_moments: bool) -> Generator:
    """A generator taught by the teachers of `shards`, which may be a sample of all."""
    device, batch, pixels = pick_device(), settings.SHARD_SIZE, math.prod(data.input_shape)
    images, labels = data.x_train[shards].to(device), data.y_train[shards].to(device)
    teachers = Teachers(images, labels, data.classes, sizes.teacher_width)
    if share_moments:
        teachers.share_moments()
    releases = SampledReleases(data, sizes.steps * batch, settings.TOP_K, len(shards))
    generator = Generator(data.input_shape, data.classes, sizes).to(device)
    optimizer = torch.optim.Adam(generator.parameters(), settings.LEARNING_RATE, settings.BETAS, fused=True)
    for step in range(sizes.steps):
        latents = generator.latents(batch)
        lessons = sizes.teacher_steps if step else sizes.first_teacher_steps
        teachers.learn(generator.in_every_class(latents), lessons)
        labels = torch.arange(step * batch, (step + 1) * batch) % data.classes
        fakes = generator(latents, labels)
        released = releases.release(teachers.vote(fakes, labels, settings.TOP_K), pixels)
        signs = agreed_signs(released, settings.THRESHOLD * releases.sigma).view_as(fakes)
        (fakes - (fakes.detach() + settings.PIXEL_STEP * signs)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return generator
