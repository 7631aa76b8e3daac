"""DataLens's networks are the published ones, they learn, and no teacher can hear another."""

import random

import pytest
import torch
from torch.nn.functional import batch_norm, conv2d, leaky_relu, one_hot

from fedwitness.errors import InputError
from fedwitness.privacy import topagg
from fedwitness.privacy.accounting import noise_for_budget
from fedwitness.privacy.synthesis import DataLensRecipe, shards, synthesize
from fedwitness.privacy.synthesis.datalens import teachers
from fedwitness.privacy.synthesis.datalens.discriminators import Discriminators, weight_shapes

SHAPE, CLASSES, TOP_K = (1, 6, 6), 3, 9
RECIPE = DataLensRecipe(shard_size=5, teacher_width=8)


def plain_discriminator(weights, images, labels):
    """One teacher as the paper draws it: the label is joined to every layer's input."""

    def joined(x):
        return torch.cat(
            [x, labels if x.ndim == 2 else labels[..., None, None].expand(-1, -1, *x.shape[2:])], 1
        )

    def kernel(name):
        outputs = len(weights[name])
        planes = weights[f"{name}_label"].view(outputs, 5, 5, -1).movedim(-1, 1)
        return torch.cat([weights[name].view(outputs, -1, 5, 5), planes], 1)

    def dense(name, x):
        return joined(x) @ torch.cat([weights[name], weights[f"{name}_label"]], 1).T

    def activated(name, x):
        gain, shift = 1 + weights[f"{name}_gain"], weights[f"{name}_shift"]
        return leaky_relu(batch_norm(x, None, None, gain, shift, training=True), 0.2)

    x = leaky_relu(conv2d(joined(images), kernel("first"), weights["first_shift"], 2, 2), 0.2)
    x = activated("second", conv2d(joined(x), kernel("second"), None, 2, 2))
    return dense("head", activated("dense", dense("dense", x.flatten(1))))[:, 0] + weights["head_shift"]


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 7, 10), (1, 1, 1)])
def test_batched_teachers_compute_what_each_would_alone(shape):
    coins = torch.Generator().manual_seed(0)
    networks = Discriminators(3, weight_shapes(shape, 4, 6), coins, torch.float64)
    for weight in networks.parameters():
        weight.data.normal_(std=0.3, generator=coins)
    images = torch.rand(3, 2, 5, *shape, generator=coins, dtype=torch.float64)
    labels = one_hot(torch.randint(4, (3, 5), generator=coins), 4).double()
    together = networks(images.permute(0, 3, 1, 4, 5, 2), labels.mT)
    for teacher in range(3):
        weights = {name: weight[teacher] for name, weight in networks.weights.items()}
        for batch in range(2):
            alone = plain_discriminator(weights, images[teacher, batch], labels[teacher])
            torch.testing.assert_close(together[teacher, batch], alone)


@pytest.mark.parametrize(("epsilon", "top_k", "sigma", "beta"), [(1, 200, 5000, 0.7), (10, 300, 800, 0.2)])
def test_the_defaults_on_mnist_are_the_published_settings(epsilon, top_k, sigma, beta):
    recipe = DataLensRecipe()
    ours = noise_for_budget(epsilon, recipe.steps * recipe.shard_size, 1e-5) * topagg.sensitivity(top_k)
    assert recipe.top_k(epsilon, 784) == top_k
    assert (ours, recipe.threshold(epsilon) * ours / 4000) == pytest.approx((sigma, beta), rel=0.03)


@pytest.fixture
def votes_after_training(monkeypatch):
    """Couples runs: the same shards, starting weights, fakes and coins, in cohorts of three teachers."""

    def seeded(shape):
        return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0))

    monkeypatch.setattr(shards, "SecretRandom", lambda: random.Random(0))
    monkeypatch.setattr(teachers, "SecretRandom", lambda: random.Random(0))
    monkeypatch.setattr(topagg, "uniform_noise", seeded)
    monkeypatch.setitem(teachers.COHORT_VALUES, "cpu", 3 * 5 * 36)

    def train(images, labels, sabotage=lambda panel: None):
        panel = teachers.Teachers(images, labels, CLASSES, RECIPE, torch.device("cpu"))
        sabotage(panel)
        fakes = seeded([5, CLASSES, *SHAPE])
        for _ in range(2):
            panel.learn(fakes, steps=2)
            votes = panel.vote(fakes[:, 0], torch.arange(5) % CLASSES, TOP_K)
        return votes

    return train


def private_data():
    coins = torch.Generator().manual_seed(1)
    images = torch.randint(256, (42, *SHAPE), generator=coins, dtype=torch.uint8)
    return images, torch.randint(CLASSES, (42,), generator=coins)


def changed_teachers(before, after):
    changed = (before.indices != after.indices) | (before.positive != after.positive)
    return changed.flatten(1).any(1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("replaced", ["image", "label"])
def test_one_record_changes_only_its_own_teacher_however_long_they_train(votes_after_training, replaced):
    images, labels = private_data()
    before = votes_after_training(images, labels)
    for teacher, (row, *_) in enumerate(shards.deal(42, 5).tolist()):
        other_images, other_labels = images.clone(), labels.clone()
        if replaced == "image":
            other_images[row] = 255
        else:
            other_labels[row] = (labels[row] + 1) % CLASSES
        after = votes_after_training(other_images, other_labels)
        assert changed_teachers(before, after) == [teacher]
        moved = (topagg.tally(before, 36) - topagg.tally(after, 36)).double().norm(dim=1)
        assert moved.max() <= topagg.sensitivity(TOP_K)


def test_a_teacher_that_diverges_still_casts_k_signs_and_infects_no_other(votes_after_training):
    def sabotage(panel):
        for weight in panel._cohorts[0]._networks.parameters():
            weight.data[1] = torch.nan

    before, after = votes_after_training(*private_data()), votes_after_training(*private_data(), sabotage)
    assert changed_teachers(before, after) == [1]
    alone = topagg.Votes(after.indices[1:2], after.positive[1:2])
    assert topagg.tally(alone, 36).abs().sum(1).tolist() == [TOP_K] * 5


def test_the_generator_learns_each_class_from_the_votes():
    quadrants = 255 * torch.eye(4).view(4, 1, 2, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
    labels = torch.arange(120) % 4
    recipe = DataLensRecipe(steps=40, teacher_width=64, latent_size=2, generator_width=256)
    made = synthesize(quadrants[labels].byte(), labels, 4, 1e4, count=400, recipe=recipe)
    pixels = made.images.float().flatten(1)
    brightest = ((pixels - pixels.mean(0)) @ quadrants.flatten(1).T).argmax(1)
    assert (brightest == made.labels).float().mean() > 0.6  # chance is 0.25, and nearly every run gives 1
    assert not made.mostly_noise


def test_too_few_images_for_one_teacher_are_refused():
    images, labels = private_data()
    with pytest.raises(InputError, match="needs 15 images"):
        synthesize(images[:14], labels[:14], CLASSES, 1.0, recipe=DataLensRecipe())
