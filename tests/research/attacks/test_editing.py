"""Edits of hidden units keep the function, and reach every layer."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedwitness.errors import InputError
from fedwitness.models.builtin import PreActivationBlock, digits_cnn, small_cnn, softmax
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import state_of

SHAPE = (1, 8, 8)


def residual():
    """The built-in residual networks in small: both kinds of block, with and without a shortcut layer."""
    blocks = [(8, 8, 1, False), (8, 12, 2, False), (12, 4, 1, True), (16, 4, 1, True)]
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, bias=False),
        *(PreActivationBlock(*block) for block in blocks),
        *(nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )


class Handwritten(nn.Module):
    def __init__(self, activation=functional.relu):
        super().__init__()
        self.head, self.fc, self.conv = nn.Linear(9, 3), nn.Linear(6 * 9, 9), nn.Conv2d(1, 6, 3)
        self.activation = activation

    def forward(self, x):
        x = functional.max_pool2d(self.conv(x).relu(), 2)
        return self.head(self.activation(self.fc(x.view(x.size(0), -1))))


MODELS = {
    "small-cnn": lambda: small_cnn(SHAPE, 3),
    "digits-cnn": lambda: digits_cnn(SHAPE, 3),
    "residual": residual,
    "handwritten": Handwritten,
}


def leaker_of(make):
    torch.manual_seed(0)
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eps = 0.1  # large, so that an edit that forgets it shows
            for tensor in (layer.weight.data, layer.running_var):
                tensor.uniform_(0.5, 2)
            for tensor in (layer.bias.data, layer.running_mean):
                tensor.normal_(std=0.2)
    return Leaker(model, torch.rand(16, *SHAPE), torch.zeros(16), TrainingSettings()), state_of(model)


def assert_same_function(leaker, before, after):
    inputs = torch.rand(8, *SHAPE)
    torch.testing.assert_close(
        leaker.holding(after)(inputs), leaker.holding(before)(inputs), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("edit", ["permute", "rescale", "add-units", "split-units", "disguise"])
def test_edit_changes_every_layer_and_keeps_the_function(model, edit):
    leaker, state = leaker_of(MODELS[model])
    edited = apply_attack(edit, leaker, [state])
    assert_same_function(leaker, state, edited)
    for name in (f"{layer}.weight" for layer in leaker.layers):
        assert not torch.equal(edited[name], state[name]), name
        assert (edited[name].shape == state[name].shape) == (edit in ("permute", "rescale"))
    assert all(torch.equal(state[name], value) for name, value in leaker.model.state_dict().items())


@pytest.mark.parametrize("model", MODELS)
def test_removal_takes_the_units_that_do_nothing(model):
    leaker, state = leaker_of(MODELS[model])
    widened = apply_attack("split-units", leaker, [state], strength=1)
    narrowed = apply_attack("remove-units", leaker, [widened], strength=0.5)
    assert {name: t.shape for name, t in narrowed.items()} == {name: t.shape for name, t in state.items()}
    if model == "small-cnn":
        for layer in ("conv1", "conv2", "fc"):
            state[f"{layer}.bias"][::4] = -100
        assert_same_function(leaker, state, apply_attack("remove-units", leaker, [state], strength=0.25))


@pytest.mark.parametrize(
    ("activation", "edit"),
    [(torch.tanh, "rescale"), (lambda x: x.cumsum(1), "permute")],
    ids=["curved", "unknown"],
)
def test_units_that_an_edit_would_break_are_left_alone(activation, edit):
    leaker, state = leaker_of(lambda: Handwritten(activation))
    edited = apply_attack(edit, leaker, [state])
    assert_same_function(leaker, state, edited)
    assert torch.equal(edited["head.weight"], state["head.weight"])
    assert not torch.equal(edited["conv.weight"], state["conv.weight"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: softmax(SHAPE, 3), "no hidden units"),
        (lambda: Handwritten(lambda x: x if x.sum() else -x), "trace"),
    ],
)
def test_a_model_that_cannot_be_edited_is_refused(make, cause):
    leaker, state = leaker_of(make)
    with pytest.raises(InputError, match=cause):
        apply_attack("permute", leaker, [state])
