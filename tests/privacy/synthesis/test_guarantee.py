"""Each step of the argument that synthetic images are private."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedwitness.privacy import topagg
from fedwitness.privacy.synthesis import (
    DataLensRecipe,
    MixtureRecipe,
    methods,
    release,
    shards,
    synthesize,
    trial,
)
from fedwitness.privacy.synthesis.mixture import teachers
from fedwitness.privacy.synthesis.mixture.basis import Basis
from fedwitness.privacy.synthesis.mixture.query import Ballot, Query
from fedwitness.privacy.synthesis.mixture.teachers import Teachers
from fedwitness.privacy.synthesis.mixture.training import fit_mixture

SHAPE, CLASSES = (1, 6, 6), 3
SMALL_DATALENS = DataLensRecipe(steps=(2, 3), fakes=6, replays=2)
both_methods = pytest.mark.parametrize(
    "recipe", [MixtureRecipe(), SMALL_DATALENS], ids=["mixture", "datalens"]
)


def noise_images(count, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (count, *SHAPE), generator=generator, dtype=torch.uint8)
    return images, torch.randint(CLASSES, (count,), generator=generator)


@pytest.fixture
def same_coins(monkeypatch):
    """Couples two runs: the same shards, and the same coins for each teacher."""

    def coins(shape):
        return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr(shards, "SecretRandom", lambda: random.Random(0))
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


@both_methods
@pytest.mark.parametrize("epsilon", [0.1, 1, 10])
def test_the_reported_guarantee_is_what_was_released(monkeypatch, epsilon, recipe):
    releases = []

    def watched(votes, dimension, sigma):
        voters, *batch, signs = votes.indices.shape
        releases.extend([(voters, signs, sigma)] * math.prod(batch))
        return topagg.noisy_tally(votes, dimension, sigma)

    monkeypatch.setattr(release, "noisy_tally", watched)
    told = synthesize(*noise_images(90, 0), CLASSES, epsilon, 1e-6, recipe=recipe).guarantee
    assert releases == [(told.teachers, told.top_k, told.sigma)] * told.queries
    assert 0.999 * epsilon < told.epsilon <= epsilon
    mu = math.sqrt(told.queries) * 2 * math.sqrt(told.top_k) / told.sigma
    delta = norm.cdf(mu / 2 - told.epsilon / mu) - math.exp(told.epsilon) * norm.cdf(
        -mu / 2 - told.epsilon / mu
    )
    assert 0.999e-6 < delta <= told.delta == 1e-6


@both_methods
def test_the_data_reaches_the_output_through_the_noisy_tallies_alone(monkeypatch, recipe):
    def fixed(votes, size, sigma):
        return (torch.arange(size).sin() * 50 * sigma).expand(*votes.indices.shape[1:-1], size)

    monkeypatch.setattr("fedwitness.randomness.secret_bytes", bytes)
    monkeypatch.setattr(shards, "SecretRandom", lambda: random.Random(0))
    monkeypatch.setattr(release, "noisy_tally", fixed)
    said = [], []
    images, labels = noise_images(300, 0)
    first = synthesize(images, labels, CLASSES, 50.0, recipe=recipe, progress=said[0].append)
    second = synthesize(0 * images, 0 * labels, CLASSES, 50.0, recipe=recipe, progress=said[1].append)
    assert said[0] == said[1]
    assert torch.equal(first.images, second.images)
    assert torch.equal(first.labels, second.labels)
    assert (first.guarantee, first.mostly_noise) == (second.guarantee, second.mostly_noise)


@both_methods
@pytest.mark.unseeded
def test_no_seed_repeats_the_noise(monkeypatch, recipe):
    drawn = []

    def watched(votes, dimension, sigma):
        released = topagg.noisy_tally(votes, dimension, sigma)
        drawn.append(released - topagg.tally(votes, dimension))
        return released

    monkeypatch.setattr(release, "noisy_tally", watched)
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        synthesize(*noise_images(30, 0), CLASSES, 1.0, recipe=recipe)
    assert (drawn[0] == drawn[len(drawn) // 2]).float().mean() < 0.3


@pytest.mark.parametrize(("images", "size"), [(1, 1), (44, 15), (45, 15), (1000, 7)])
def test_no_image_is_in_two_shards(images, size):
    dealt = shards.deal(images, size)
    assert dealt.shape == (images // size, size)
    assert len(dealt.unique()) == dealt.numel()
    assert 0 <= dealt.min() <= dealt.max() < images


def test_one_image_moves_the_trials_count_by_at_most_its_sensitivity():
    pairs = list(itertools.product(range(3), repeat=2))
    moves = []
    for others in itertools.combinations_with_replacement(pairs, 3):
        counts = [trial.excess(*torch.tensor([*others * 4, own]).T, 3) / 13 for own in pairs]
        moves.append(max(counts) - min(counts))
    assert trial.SENSITIVITY - 1 < max(moves) <= trial.SENSITIVITY


def test_the_trial_sees_no_image_that_the_generator_does_and_its_noise_keeps_the_budget(monkeypatch):
    images, labels = noise_images(300, 0)
    images[:, 0, 0, 0], seen, sigmas = labels, [], []

    def fit(job, recipe):
        seen.append(job.images)
        return fit_mixture(job, recipe)

    def classify(made, held_out):
        seen.append(held_out)
        return held_out[:, 0, 0, 0].long()

    monkeypatch.setattr(methods, "fit_mixture", fit)
    monkeypatch.setattr(trial, "rounded_noise", lambda shape, sigma: sigmas.append(sigma) or 0)
    told = synthesize(images, labels, CLASSES, 5.0, classify=classify).guarantee
    assert [*map(len, seen)] == [240, 60] and len(torch.cat(seen).unique(dim=0)) == 300
    (mu,) = (trial.SENSITIVITY * 60 / sigma for sigma in sigmas)
    delta = norm.cdf(mu / 2 - told.epsilon / mu) - math.exp(told.epsilon) * norm.cdf(
        -mu / 2 - told.epsilon / mu
    )
    assert 0.99 * told.delta < delta <= told.delta


def test_votes_that_the_noise_does_not_cover_are_not_released():
    def votes(*shape):
        return topagg.compress(torch.ones(*shape[:-1], 9), shape[-1], clip=1)

    releases = release.Releases(1.0, 1e-5, queries=5, top_k=2, teachers=4)
    releases.release(votes(4, 3, 2), 9)
    for shape, message in [((4, 3), "2 signs"), ((8, 2), "4 teachers"), ((4, 3, 2), "5 queries")]:
        with pytest.raises(ValueError, match=message):
            releases.release(votes(*shape), 9)
    assert releases.guarantee.queries == 3
