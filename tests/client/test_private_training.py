"""DP-SGD's steps, also on weights that a hostile server chose."""

import copy

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn.functional import cross_entropy

from fedwitness.client import private_training
from fedwitness.client.private_training import (
    PrivateGradients,
    UnfitModel,
    check_private_model,
    train_privately,
)
from fedwitness.models import build_model
from fedwitness.settings.task import ModelSettings, TrainingSettings
from fedwitness.tensors import state_of

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")  # Opacus's own, as the reference


def examples(count=20, *shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, *shape or (6,), generator=generator)
    return x, torch.randint(3, (count,), generator=generator)


def summed(model, x, y, clip=1.0, noise=0.0):
    gradients = PrivateGradients(model, clip, noise)
    gradients.set(x, y, torch.arange(len(y)), 1)
    flat = torch.cat([p.grad.flatten() for p in gradients.parameters.values()])
    gradients.close()
    return flat


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 3))


class Centred(nn.Module):
    def forward(self, x):
        return x - 0.9 * x.mean(0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest.copy_(x.detach().max())
        return x


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize("clip", [0.1, 100])
def test_the_clipped_sum_is_that_of_opacuss_own_hooks(clip, monkeypatch):
    monkeypatch.setattr(private_training, "MOST_HELD", 7)
    model, (x, y) = build_model(ModelSettings(), (1, 8, 8), 3), examples(20, 1, 8, 8)
    hooked = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(hooked.parameters()), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1
    )
    cross_entropy(hooked(x), y, reduction="sum").backward()
    optimizer.pre_step()
    theirs = torch.cat([p.grad.flatten() for p in hooked.parameters()])
    assert (summed(model, x, y, clip) - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("scale", [1, 1e10, 1e19, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("middle", [nn.ReLU(inplace=True), Centred()])
def test_one_example_moves_the_sum_by_at_most_the_clip_whatever_the_weights(scale, middle):
    model, (x, y) = mlp(middle), examples()
    x[:, 0], x[0, 0] = 0, 1e9  # so the weights can single out the first example
    with torch.no_grad():
        model[0].weight[:, 0] *= scale
    with_it, without = summed(model, x, y, clip=0.5), summed(model, x[1:], y[1:], clip=0.5)
    assert (with_it - without).norm() <= 0.5  # which NaN is not
    assert without.norm() > 0.5 or not scale < torch.inf


def test_an_empty_batch_gets_the_same_noise():
    model, (x, y) = nn.Linear(6, 3000), examples()
    for rows in (0, 1):
        assert summed(model, x[:rows], y[:rows], clip=0.5, noise=4).std() == pytest.approx(2, rel=0.03)


def train(model, rate, steps, noise):
    x, y = examples(200)
    mechanism = {"noise_multiplier": noise, "rate": rate, "steps": steps, "expected_batch": 200 * rate}
    train_privately(model, x, y, TrainingSettings(), clip=1, **mechanism)
    return state_of(model)["0.weight"]


def test_each_example_joins_each_step_on_a_coin_of_its_own(monkeypatch):
    batches = []
    monkeypatch.setattr(PrivateGradients, "set", lambda self, x, y, rows, divisor: batches.append(rows))
    train(mlp(), 0.1, 2000, 1)
    sizes, joins = torch.tensor([*map(len, batches)]).float(), torch.cat(batches).bincount().float()
    assert (sizes.mean(), sizes.var()) == (pytest.approx(20, rel=0.02), pytest.approx(18, rel=0.15))
    assert joins.var() == pytest.approx(180, rel=0.4)  # shuffled epochs would give 0


@pytest.mark.unseeded
@pytest.mark.parametrize(("rate", "noise", "middle"), [(1, 1, ()), (0.5, 0, ()), (1, 0, [nn.Dropout()])])
def test_no_seed_fixes_the_noise_the_batches_or_dropout(rate, noise, middle):
    assert not torch.equal(train(mlp(*middle), rate, 1, noise), train(mlp(*middle), rate, 1, noise))
    assert torch.equal(train(mlp(), 1, 1, 0), train(mlp(), 1, 1, 0))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (mlp(nn.BatchNorm1d(8)), r"layer 1 \(BatchNorm1d\).*ModuleValidator.fix"),
        (mlp(nn.LSTM(8, 8)), r"layer 1 \(LSTM\)"),
        (mlp(nn.BatchNorm1d(8, affine=False)), "each example alone"),
        (mlp(Counting()), "each example alone"),
        (mlp(Branching()), "each example alone"),
        (mlp().bfloat16(), r"model.float\(\)"),
    ],
)
@pytest.mark.parametrize("held", [1, 2])
def test_a_model_that_cannot_train_privately_is_refused_with_the_fix(model, words, held, monkeypatch):
    monkeypatch.setattr(private_training, "MOST_HELD", held)
    with pytest.raises(UnfitModel, match=words):
        check_private_model(model, (6,))


def test_the_fix_works_and_so_does_a_frozen_backbone():
    settings = ModelSettings(name="digits-cnn", freeze_backbone=True)
    check_private_model(build_model(settings, (1, 4, 4), 3), (1, 4, 4))
    check_private_model(ModuleValidator.fix(mlp(nn.BatchNorm1d(8)), num_groups=2), (6,))
