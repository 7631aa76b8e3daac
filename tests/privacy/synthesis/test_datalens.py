"""DataLens's teachers vote by their discriminators, none can hear another, and the generator learns."""

import random

import pytest
import torch

from fedwitness.errors import InputError
from fedwitness.privacy import topagg
from fedwitness.privacy.synthesis import DataLensRecipe, release, shards, synthesize
from fedwitness.privacy.synthesis.datalens import teachers
from fedwitness.randomness import _seeded

SHAPE, CLASSES = (1, 6, 6), 3


def private_data():
    coins = torch.Generator().manual_seed(1)
    images = torch.randint(256, (42, *SHAPE), generator=coins, dtype=torch.uint8)
    return images, torch.randint(CLASSES, (42,), generator=coins)


def test_each_teacher_votes_for_the_largest_of_its_own_discriminators_gradient(monkeypatch):
    coins = torch.Generator().manual_seed(0)
    recipe = DataLensRecipe(teacher_width=8, locality=2)
    mixing = torch.rand(8, 7, generator=coins)
    monkeypatch.setattr(teachers, "uniform_noise", lambda shape: mixing)
    images, labels = private_data()[0].unflatten(0, (6, 7)), (torch.arange(42) % CLASSES).view(6, 7)
    rivals, fakes = torch.randint(256, (9, 36), generator=coins).double().split([7, 2])
    mean = rivals.mean(0).round()
    gates = torch.where(mixing < 0.5, 1.0, -1.0).double() @ (rivals - mean)

    def term(x, other):
        likeness = ((gates @ (x - mean) > 0) == (gates @ (other - mean) > 0)).double().mean() ** 2
        return likeness * (x - mean) @ (other - mean)

    panel = teachers.Teachers(images, labels, recipe)
    for fake, votes in zip(fakes, panel.votes(1, rivals.float() / 255, fakes.float() / 255), strict=True):
        for teacher, (indices, positive) in enumerate(zip(*votes, strict=True)):
            x, places = fake.clone().requires_grad_(), (labels[teacher] == 1).nonzero()[:, 0]
            sum(term(x, images[teacher, i].flatten()) - term(x, rivals[i]) for i in places).backward()
            assert x.grad[indices].abs().min() == x.grad.abs().topk(panel.top_k).values[-1]
            assert torch.equal(positive, x.grad[indices] > 0)


@pytest.mark.parametrize("replaced", ["image", "label"])
def test_one_record_changes_only_its_own_teachers_votes_in_a_whole_run(monkeypatch, replaced):
    """Two runs share their coins and their released tallies, which is what composition asks about."""
    monkeypatch.setattr(shards, "SecretRandom", lambda: random.Random(0))
    recipe = DataLensRecipe(shard_size=5, steps=(3, 3), fakes=6, replays=1)

    def all_votes(images, labels):
        cast = []

        def watched(votes, dimension, sigma):
            cast.append(
                [topagg.tally(topagg.Votes(i[None], p[None]), 36) for i, p in zip(*votes, strict=True)]
            )
            return sigma * (len(cast) * torch.arange(dimension)).sin()

        monkeypatch.setattr(release, "noisy_tally", watched)
        with _seeded("coupled"):
            told = synthesize(images, labels, CLASSES, 1.0, count=1, recipe=recipe).guarantee
        return torch.stack([torch.stack(query) for query in cast]), told

    images, labels = private_data()
    before, told = all_votes(images, labels)
    assert (before.abs().sum(2) == told.top_k).all()  # even from a teacher that lacks the class
    for teacher, (row, *_) in enumerate(shards.deal(42, 5).tolist()):
        other_images, other_labels = images.clone(), labels.clone()
        if replaced == "image":
            other_images[row] = 255 - images[row]
        else:
            other_labels[row] = (labels[row] + 1) % CLASSES
        moved = all_votes(other_images, other_labels)[0] - before
        assert moved.any(2).any(0).nonzero()[:, 0].tolist() == [teacher]
        assert moved.sum(1).double().norm(dim=1).max() <= topagg.sensitivity(told.top_k)


def quadrants():
    return 255 * torch.eye(4).view(4, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)


def test_the_generator_learns_each_class_from_the_votes():
    labels = torch.arange(600) % 4
    made = synthesize(quadrants()[labels].byte(), labels, 4, 100.0, recipe=DataLensRecipe(steps=(10, 10)))
    brightest = (made.images.float().flatten(1) @ quadrants().flatten(1).T).argmax(1)
    assert (brightest == made.labels).float().mean() > 0.9  # chance is 0.25
    assert not made.mostly_noise


@pytest.mark.parametrize(("locality", "spreads"), [(0, False), (4, True)])
def test_likeness_lets_the_generator_learn_both_shapes_of_a_class(locality, spreads):
    images, labels = quadrants()[torch.arange(600) % 2].byte(), torch.zeros(600, dtype=torch.int64)
    recipe = DataLensRecipe(steps=(20, 20), locality=locality, warp=0, grain=0)
    made = synthesize(images, labels, 1, 1e4, recipe=recipe).images.float()
    left_over_right = made[..., :4, :4].mean((1, 2, 3)) - made[..., :4, 4:].mean((1, 2, 3))
    rarer = min((side * left_over_right > 128).float().mean() for side in (1, -1))
    assert (rarer > 0.2) == spreads


def test_too_few_images_for_one_teacher_are_refused():
    images, labels = private_data()
    with pytest.raises(InputError, match="needs 15 images"):
        synthesize(images[:14], labels[:14], CLASSES, 1.0, recipe=DataLensRecipe())
