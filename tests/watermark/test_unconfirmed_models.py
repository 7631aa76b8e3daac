"""A wrapped model whose inputs' range, or whose outputs' meaning, nobody gave."""

import copy

import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from torch import nn

import fedwitness
from fedwitness.evidence.reading import Evidence

IMAGE = (1, 6, 6)


def network(width, outputs):
    torch.manual_seed(0)
    layers = nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(nn.Flatten(), *layers)


def trained(x, y, outputs, loss):
    model = network(x[0].numel(), outputs)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(200):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model.requires_grad_()


@torch.no_grad()
def change_of_releases(model, x, run, **options):
    """How far releases move the outputs on the real inputs, in budgets."""
    fedwitness.WitnessStrategy(FedAvg(), model, run=run, **options).close()
    marked, changes, file = copy.deepcopy(model), [], run.with_suffix(".safetensors")
    for client in "abcd":
        marked.load_state_dict(load_file(fedwitness.release(run, client, file, model=model, new_client=True)))
        changes.append(marked(x) - model(x))
    assert fedwitness.trace(file, run).accused == ["d"]
    return float(torch.stack(changes).square().mean().sqrt() / model(x).std()) / 0.03


def draw(*shape):
    return torch.randn(600, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("shape", "middle", "spread"), [(IMAGE, 128, 50), ((14,), 90, 17), ((14,), 0, 1)])
def test_a_classifier_of_any_range_keeps_its_scores(tmp_path, shape, middle, spread):
    x, y = middle + spread * draw(*shape), draw(*shape).flatten(1)[:, :4].argmax(1)
    model = trained(x, y, 4, nn.functional.cross_entropy)
    assert change_of_releases(model, x, tmp_path / "run", input_shape=shape) < 3  # what triggers may take


@pytest.mark.parametrize("shape", [IMAGE, (14,)])
def test_a_regression_that_looks_like_a_classifier_keeps_its_values(tmp_path, shape):
    x = draw(*shape).sigmoid() if shape == IMAGE else draw(*shape)
    model = trained(x, 2 * draw(*shape).flatten(1)[:, :2], 2, nn.functional.mse_loss)
    options = {"example": x[:64]} if shape == IMAGE else {"input_shape": shape}
    assert change_of_releases(model, x, tmp_path / "run", **options) < 2


@pytest.mark.parametrize(
    ("options", "has_triggers"),
    [
        ({"input_shape": IMAGE}, False),
        ({"input_shape": IMAGE, "classifier": True}, False),
        ({"example": draw(*IMAGE)}, False),
        ({"example": torch.zeros(2, *IMAGE), "classifier": True}, False),
        ({"example": draw(*IMAGE), "classifier": True}, True),
        (
            {"input_shape": IMAGE, "classifier": True, "settings": {"watermark": {"input_range": [0, 1]}}},
            True,
        ),
        ({"input_shape": IMAGE, "settings": {"watermark": {"solver": "paper"}}}, True),
    ],
)
def test_triggers_need_both_confirmed_or_a_setting_that_asks(tmp_path, options, has_triggers):
    fedwitness.WitnessStrategy(FedAvg(), network(36, 4), run=tmp_path / "run", **options).close()
    run = Evidence.open(tmp_path / "run")
    assert (run.layout.feature_layer is not None, run.interface.classes) == (has_triggers, 4)
