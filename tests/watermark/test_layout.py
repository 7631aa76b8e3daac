import pytest
import torch
from runs import small_settings
from torch import nn

from fedwitness.errors import InputError
from fedwitness.models.builtin import BUILT_IN
from fedwitness.server.opening import open_run
from fedwitness.watermark.layout import find_layout

IMAGES = torch.rand(2, 1, 8, 8)


class DeclaredBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.out, self.hidden = nn.Linear(32, 32), nn.Linear(32, 10), nn.Linear(64, 32)

    def forward(self, x):
        return self.out(self.hidden(x.flatten(1)).relu()).log_softmax(1)


class Pair(DeclaredBackwards):
    def forward(self, x):
        return super().forward(x), x


def test_layers_are_found_by_running_the_model():
    layout = find_layout(DeclaredBackwards(), IMAGES)
    assert (layout.carriers, layout.feature_layer, layout.head) == (("hidden", "out"), "hidden", "out")
    assert (layout.features, layout.classes) == (32, 10)


def test_pooled_features_take_the_last_convolution():
    layout = find_layout(BUILT_IN["preresnet-18"]((1, 8, 8), 10), IMAGES)
    assert (layout.feature_layer, layout.features) == ("stage4.1.branch.conv2", 512)


def test_the_settings_override_what_is_found():
    layout = find_layout(BUILT_IN["small-cnn"]((1, 8, 8), 10), IMAGES, head="fc", carriers=["conv2"])
    assert (layout.head, layout.feature_layer, layout.carriers) == ("fc", "conv2", ("conv2",))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Pair(), {}, "one tensor"),
        (nn.Flatten(), {}, "no torch.nn.Linear"),
        (nn.Linear(5, 3), {}, "fails on inputs"),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), {}, "128 weights"),
        (DeclaredBackwards(), {"head": "unused"}, "not among its usable layers"),
        (DeclaredBackwards(), {"feature_layer": "out"}, "not the 32 inputs"),
    ],
)
def test_refusals_give_the_reason(model, options, reason):
    with pytest.raises(InputError, match=reason):
        find_layout(model, IMAGES, **options)


def test_a_refused_model_leaves_no_run_behind(tmp_path):
    with pytest.raises(InputError, match="cannot be marked"):
        open_run(tmp_path / "run", small_settings(), Pair(), (1, 8, 8), 10)
    assert not (tmp_path / "run").exists()
