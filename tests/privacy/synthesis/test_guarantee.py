"""Each step of the argument that synthetic images are private."""

import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedwitness.privacy import topagg
from fedwitness.privacy.synthesis import datalens, synthesize, teachers
from fedwitness.privacy.synthesis.basis import Basis
from fedwitness.privacy.synthesis.query import Ballot, Query
from fedwitness.privacy.synthesis.recipe import Recipe
from fedwitness.privacy.synthesis.teachers import Teachers

SHAPE, CLASSES = (1, 6, 6), 3


def noise_images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (count, *SHAPE), generator=generator, dtype=torch.uint8)
    return images, torch.randint(CLASSES, (count,), generator=generator)


@pytest.fixture
def same_coins(monkeypatch):
    """Couples two runs: the same shards, and the same coins for each teacher."""

    def coins(shape):
        return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr(teachers.secrets, "SystemRandom", lambda: random.Random(0))
    monkeypatch.setattr(teachers, "uniform_noise", coins)
    monkeypatch.setattr(topagg, "uniform_noise", coins)


@pytest.mark.parametrize("shard_size", [1, 4])
def test_replacing_an_image_and_its_label_changes_one_teachers_votes(same_coins, shard_size):
    images, labels = noise_images(200, 0)
    basis = Basis(SHAPE, 20)
    fakes = torch.randn(CLASSES, 4, 20, generator=torch.Generator().manual_seed(1)) / 4
    query = Query(Ballot(20, 8), fakes, torch.ones(CLASSES))
    before = Teachers(images, labels, basis, shard_size, "cpu").vote(query)
    assert before.indices.shape == (200 // shard_size, query.ballot.top_k)

    distances = []
    for row in range(0, 200, 5):
        other_images, other_labels = images.clone(), labels.clone()
        other_images[row], other_labels[row] = 255 * (row % 2), (labels[row] + 1) % CLASSES
        after = Teachers(other_images, other_labels, basis, shard_size, "cpu").vote(query)
        changed = (before.indices != after.indices) | (before.positive != after.positive)
        assert changed.any(1).sum() <= 1
        distances.append((topagg.tally(before, query.size) - topagg.tally(after, query.size)).double().norm())
    assert 0 < max(distances) <= topagg.sensitivity(query.ballot.top_k)


@pytest.mark.parametrize("epsilon", [0.1, 1, 10])
def test_the_reported_guarantee_is_what_was_released(monkeypatch, epsilon):
    releases = []

    def watched(votes, dimension, sigma):
        releases.append((*votes.indices.shape, sigma))
        return topagg.noisy_tally(votes, dimension, sigma)

    monkeypatch.setattr(datalens, "noisy_tally", watched)
    told = synthesize(*noise_images(90, 0), CLASSES, epsilon, 1e-6).guarantee
    assert releases == [(told.teachers, told.top_k, told.sigma)] * told.queries
    assert 0.999 * epsilon < told.epsilon <= epsilon
    mu = math.sqrt(told.queries) * 2 * math.sqrt(told.top_k) / told.sigma
    delta = norm.cdf(mu / 2 - told.epsilon / mu) - math.exp(told.epsilon) * norm.cdf(
        -mu / 2 - told.epsilon / mu
    )
    assert 0.999e-6 < delta <= told.delta == 1e-6


def test_the_data_reaches_the_output_through_the_noisy_tallies_alone(monkeypatch):
    monkeypatch.setattr("os.urandom", bytes)
    monkeypatch.setattr(teachers.secrets, "SystemRandom", lambda: random.Random(0))
    monkeypatch.setattr(datalens, "noisy_tally", lambda votes, size, sigma: torch.arange(size).sin() * 50)
    first, second = (synthesize(*noise_images(300, seed), CLASSES, 50.0) for seed in (0, 1))
    assert torch.equal(first.images, second.images)
    assert torch.equal(first.labels, second.labels)
    assert (first.guarantee, first.mostly_noise) == (second.guarantee, second.mostly_noise)


def test_no_seed_repeats_the_noise(monkeypatch):
    drawn = []

    def watched(votes, dimension, sigma):
        released = topagg.noisy_tally(votes, dimension, sigma)
        drawn.append(released - topagg.tally(votes, dimension))
        return released

    monkeypatch.setattr(datalens, "noisy_tally", watched)
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        synthesize(*noise_images(30, 0), CLASSES, 1.0, recipe=Recipe(stages=((1.0, 1),)))
    assert (drawn[0] == drawn[1]).float().mean() < 0.3
