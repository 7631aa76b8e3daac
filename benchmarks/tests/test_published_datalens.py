"""The baseline is DataLens as published, and the steps that are said to break its guarantee do."""

import random

import pytest
import torch
from torch.nn.functional import batch_norm, conv2d, leaky_relu, one_hot

from fedwitness.privacy import topagg
from fedwitness.privacy.accounting import noise_for_budget
from fedwitness_benchmarks.published_datalens import settings, teachers
from fedwitness_benchmarks.published_datalens.discriminators import Discriminators, weight_shapes
from fedwitness_benchmarks.published_datalens.training import balanced_shards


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


def test_the_noise_and_the_threshold_are_the_published_ones():
    queries = settings.Sizes.steps * settings.SHARD_SIZE
    sigma = noise_for_budget(settings.EPSILON, queries, settings.DELTA) * topagg.sensitivity(settings.TOP_K)
    assert (sigma, settings.THRESHOLD * sigma / 4000) == pytest.approx((5000, 0.7), rel=0.01)


@pytest.mark.parametrize(("shared", "reached"), [(False, [0]), (True, [0, 8])])
def test_shared_moments_carry_one_image_to_another_teacher(monkeypatch, shared, reached):
    monkeypatch.setattr(teachers, "SecretRandom", lambda: random.Random(0))
    coins = torch.Generator().manual_seed(0)
    images = torch.randint(256, (16, 5, 1, 6, 6), generator=coins, dtype=torch.uint8)
    fakes, labels = torch.rand(5, 2, 1, 6, 6, generator=coins), torch.arange(5) % 2

    def voted_on():
        panel = teachers.Teachers(images, labels.expand(16, -1), 2, 8)
        if shared:
            panel.share_moments()
        panel.learn(fakes, 3)
        return panel.vote(fakes[:, 0], labels, 9).indices.sort().values

    before = voted_on()
    images[0, 0] = 255
    assert (voted_on() != before).flatten(1).any(1).nonzero()[:, 0].tolist() == reached


def test_one_label_changes_many_balanced_shards_and_some_images_are_in_two():
    labels = torch.arange(150) % 3
    before = balanced_shards(labels)
    labels[0] = 1
    after = balanced_shards(labels)
    assert (before != after).any(1).sum() == 10
    assert len(before.unique()) == 150 > len(after.unique())
