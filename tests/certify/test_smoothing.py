import numpy as np
import pytest
import torch
from torch import nn

from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.smoothing import count_votes
from fedwitness.tensors import digest

MODELS = 1500


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Wired(nn.Module):
    """A frozen layer and a trained one, joined in any way."""

    def __init__(self, wiring, bias=True):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3, bias=bias)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def on_a_backbone(m, x):
    return m.head(m.body(x).relu())


def whole_noisy_models(model, inputs, sigma):
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    votes = torch.zeros(len(inputs), 3)
    for _ in range(MODELS):
        noisy = {name: p + sigma * torch.randn_like(p) for name, p in trained.items()}
        votes += nn.functional.one_hot(torch.func.functional_call(model, noisy, inputs).argmax(1), 3)
    return votes.numpy()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Wired(on_a_backbone),
        lambda: nn.Linear(3, 3, bias=False),
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).eval(),
        lambda: Wired(lambda m, x: m.head(x).tanh() if m.head.weight.abs().sum() > 0 else x),
    ],
    ids=["head", "no bias", "network", "branching"],
)
def test_votes_are_those_of_whole_noisy_models(make):
    model, inputs = make(), torch.randn(8, 3) * 2
    before = digest(model.state_dict())
    votes = count_votes(model, inputs, 0.25, MODELS)
    assert (votes.sum(1) == MODELS).all()
    assert digest(model.state_dict()) == before
    expected = whole_noisy_models(model, inputs, 0.25)
    assert np.abs(votes - expected).max() < 6 * (MODELS / 2) ** 0.5  # six standard deviations
    assert np.abs(count_votes(model, inputs, 0.05, MODELS) - expected).max() > 6 * (MODELS / 2) ** 0.5


@pytest.mark.unseeded
def test_no_seed_reaches_the_votes():
    model, inputs = nn.Linear(3, 3), torch.randn(50, 3)
    first = count_votes(model, inputs, 1.0, 500)
    torch.manual_seed(0)
    nn.Linear(3, 3), torch.randn(50, 3)
    assert (count_votes(model, inputs, 1.0, 500) != first).any()


@pytest.mark.parametrize("bias", [True, False])
def test_a_heads_reach_is_the_exact_distance_to_another_class(bias):
    model, x = Wired(on_a_backbone, bias), torch.ones(1, 3)
    (label,), (reach,) = LinearHead.find(model, (3,)).reach(x)
    trained = dict(model.head.named_parameters(prefix="head"))
    best, second = model(x)[0].topk(2).values
    slopes = torch.autograd.grad(second - best, list(trained.values()))
    length = torch.cat([slope.flatten() for slope in slopes]).norm()
    for factor, keeps in ((0.999, True), (1.001, False)):
        step = factor * reach / length
        moved = {name: p + step * slope for (name, p), slope in zip(trained.items(), slopes, strict=True)}
        assert (torch.func.functional_call(model, moved, x).argmax() == label) == keeps


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.body(m.head(x)),
        lambda m, x: m.head(x).relu(),
        lambda m, x: m.head(x).clamp_(max=1e6),
        lambda m, x: m.head(m.head(x)),
        lambda m, x: m.head((x @ m.head.weight.detach()).relu()),
        lambda m, x: m.head(x[:, None])[:, 0] * 2,
    ],
    ids=["not last", "activation", "in place", "twice", "weights reused", "scaled"],
)
def test_a_trained_layer_that_is_not_simply_last_is_no_linear_head(wiring):
    assert LinearHead.find(Wired(wiring), (3,)) is None


def test_two_trained_layers_are_no_linear_head():
    assert LinearHead.find(Wired(on_a_backbone).requires_grad_(), (3,)) is None


@pytest.mark.parametrize(
    ("layer", "steady"),
    [(nn.Tanh(), True), (nn.Dropout(), False), (nn.BatchNorm1d(3, affine=False), False)],
)
def test_features_that_differ_in_training_are_noticed(layer, steady):
    assert LinearHead.find(nn.Sequential(layer, nn.Linear(3, 3)), (3,)).is_steady_in_training((3,)) == steady
