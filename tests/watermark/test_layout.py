import pytest
import torch
from runs import small_settings
from torch import nn

from fedwitness.errors import InputError
from fedwitness.models.builtin import BUILT_IN
from fedwitness.models.discovery import discover
from fedwitness.server.opening import open_run
from fedwitness.tensors import trainable_names
from fedwitness.watermark.placing import find_layout


def layout_of(model, **options):
    return find_layout(model, discover(model, (1, 8, 8)), trainable_names(model), **options)


class DeclaredBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.out, self.hidden = nn.Linear(32, 32), nn.Linear(32, 10), nn.Linear(64, 32)

    def forward(self, x):
        return self.out(self.hidden(x.flatten(1)).relu()).log_softmax(1)


class Labels(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(64, 10))

    def forward(self, x):
        return (x.flatten(1) @ self.centres).argmax(1)


def test_layers_are_found_by_running_the_model():
    layout = layout_of(DeclaredBackwards())
    assert (layout.carriers, layout.occasional) == (("hidden", "out", "unused"), ("unused",))
    assert (layout.feature_layer, layout.head) == ("hidden", "out")
    assert (layout.features, layout.classes) == (32, 10)


def test_pooled_features_take_the_last_convolution():
    layout = layout_of(BUILT_IN["preresnet-18"]((1, 8, 8), 10))
    assert (layout.feature_layer, layout.features) == ("stage4.1.branch.conv2", 512)


def test_the_settings_override_what_is_found():
    layout = layout_of(BUILT_IN["small-cnn"]((1, 8, 8), 10), head="fc", carriers=["conv2"])
    assert (layout.head, layout.feature_layer, layout.carriers) == ("fc", "conv2", ("conv2",))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Labels(), {}, "no tensor of real values"),
        (nn.Flatten(), {}, "no weight matrix"),
        (nn.Linear(5, 3), {}, "fails on float32 inputs"),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), {}, "128 weights"),
        (DeclaredBackwards(), {"head": "unused"}, "not among its usable layers"),
        (DeclaredBackwards(), {"feature_layer": "out"}, "not the inputs of"),
    ],
)
def test_refusals_give_the_reason(model, options, reason):
    with pytest.raises(InputError, match=reason):
        layout_of(model, **options)


def test_a_refused_model_leaves_no_run_behind(tmp_path):
    with pytest.raises(InputError, match="cannot be marked"):
        open_run(tmp_path / "run", small_settings(), Labels(), (1, 8, 8), 10)
    assert not (tmp_path / "run").exists()
