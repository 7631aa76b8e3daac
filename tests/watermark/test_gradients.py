"""A gradient that is kept as factors gives what the whole one would."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call

from fedwitness.watermark.code.gradients import Tape
from fedwitness.watermark.metric import Metric, spread_out

WIDTH = 48


class Network(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.first, self.second, self.step = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64, bias=False), step

    def forward(self, inputs):
        return self.second(self.step(self.first, inputs))


def force(layer, inputs):
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(layer(inputs).tanh().sum(), inputs, create_graph=True)[0]


# How a network uses its first layer, and whether that layer's gradient can stay in factors.
USES = {
    "once": (lambda layer, x: layer(x).tanh(), True),
    "changed in place": (lambda layer, x: layer(input=x).relu_(), True),
    "twice": (lambda layer, x: layer(layer(x).tanh()), True),
    "on too many rows in all": (lambda layer, x: layer(layer(layer(x))), False),
    "also by its weight": (lambda layer, x: layer(x) @ layer.weight, False),
    "differentiated by the model": (force, False),
}


@pytest.mark.parametrize(("step", "is_factored"), USES.values(), ids=USES)
def test_each_pass_gives_autograd_s_gradients(step, is_factored):
    torch.manual_seed(0)
    model, inputs = Network(step), torch.randn(2, 5, WIDTH)
    weights = dict(model.named_parameters())
    tape = Tape(weights)
    with tape.recording(model, weights):
        output = functional_call(model, tape.leaves, inputs)
    assert not any("forward" in vars(module) for module in model.modules())

    for names, again in (["second.weight"], True), (list(weights), False):
        slope, taken = torch.randn(output.shape), []
        tape.backward((output * slope).sum(), names, lambda *each, into=taken: into.append(each), again)
        assert sorted(name for name, _ in taken) == sorted(names)
        for name, gradient in taken:
            (expected,) = torch.autograd.grad(model(inputs), weights[name], slope)
            torch.testing.assert_close(gradient.rows(lambda rows: rows), expected, atol=1e-4, rtol=1e-4)
    assert (dict(taken)["first.weight"].left is not None) == is_factored


def test_factors_give_the_metric_and_the_effect_of_the_whole_gradient():
    torch.manual_seed(0)
    model, inputs, slope = nn.Sequential(nn.Linear(WIDTH, 96)), torch.randn(20, WIDTH), torch.randn(20, 96)
    tape, taken = Tape({"0.weight": model[0].weight}), {}
    with tape.recording(model, tape.leaves):
        output = functional_call(model, tape.leaves, inputs)
    tape.backward((output * slope).sum(), tape.leaves, taken.__setitem__, again=False)
    gradient, whole = taken["0.weight"], slope.T @ inputs
    assert len(gradient.condensed) == 20

    expected = Metric.fit(whole[whole.norm(dim=1).argsort(descending=True)[:40]], 8, 0.1)
    strongest = gradient.strongest(40)
    metric = Metric.fit(strongest.condensed, 8, 0.1, start=strongest.rows(partial(spread_out, count=8)))
    torch.testing.assert_close(metric.soften(inputs), expected.soften(inputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(metric.soften(gradient.condensed).norm(), metric.soften(whole).norm())
