"""The model that a site holds after a round names that site, in half precision too, even if it is small."""

import pytest
import torch
from torch import nn

from fedwitness import Verifier
from fedwitness.evidence.reading import Evidence
from fedwitness_benchmarks.own_apps import OwnApp, federate_app


def table():
    x = torch.randn(4500, 14)
    y = (x[:, :1] + x[:, 1:2] * x[:, 2:3] + 0.5 * torch.randn(len(x), 1) > 0).float()
    model = nn.Sequential(nn.Linear(14, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))
    return model, x, y, 1e-3, nn.functional.binary_cross_entropy_with_logits


def lone_head():
    y = torch.randint(10, (4500,))
    x = 0.6 * torch.randn(10, 32)[y] + torch.randn(len(y), 32)
    model = nn.Sequential(nn.Linear(32, 128).requires_grad_(False), nn.Tanh(), nn.Linear(128, 10))
    return model, x, y, 3e-3, nn.functional.cross_entropy


@pytest.mark.parametrize("is_classifier", [True, False])
def test_training_shows_whether_a_row_of_outputs_bears_a_classifiers_noise(is_classifier, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(14, 128), nn.ReLU(), nn.Linear(128, 2)), torch.randn(300, 14)
    y, loss = (
        (x[:, :2].argmax(1), nn.functional.cross_entropy)
        if is_classifier
        else (x[:, :2], nn.functional.mse_loss)
    )
    app = OwnApp(model, (x, y), (x, y), torch.arange(300).chunk(3), lambda p: torch.optim.SGD(p, 0.05), loss)
    noises = {}
    for said in (None, True, False):
        federate_app(app, 1, 0, run=tmp_path / str(said), input_shape=(14,), classifier=said)
        noises[said] = Evidence.open(tmp_path / str(said)).latest.noise
    assert noises[True] > 3 * noises[False]
    assert (noises[None] > 2 * noises[False]) == is_classifier


def test_one_padded_update_does_not_lower_everyones_noise(tmp_path):
    class OnePads(OwnApp):
        def fit(self, model, rows, seed):
            super().fit(model, rows, seed)
            if 0 in rows:
                for each in model.parameters():
                    each.data += torch.randn_like(each)

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(14, 128), nn.ReLU(), nn.Linear(128, 2)), torch.randn(300, 14)
    data, shares = (x, x[:, :2].argmax(1)), torch.arange(300).chunk(3)
    app = OnePads(model, data, data, shares, lambda p: torch.optim.SGD(p, 0.05))
    for said in (None, True):
        federate_app(app, 1, 0, run=tmp_path / str(said), input_shape=(14,), classifier=said)
    observed, told = (Evidence.open(tmp_path / str(said)).latest.noise for said in (None, True))
    assert observed > told / 2


@pytest.mark.parametrize("task", [table, lone_head])
def test_a_sites_last_checkpoint_is_traced_as_proved(task, tmp_path):
    torch.manual_seed(0)
    model, x, y, rate, loss = task()
    app = OwnApp(
        model, (x, y), (x, y), torch.arange(len(x)).chunk(3), lambda p: torch.optim.Adam(p, rate), loss
    )
    held = federate_app(
        app, 3, 0, run=tmp_path, example=x[:32], classifier=task is lone_head, settings={"device": "cpu"}
    )
    verifier = Verifier(tmp_path)
    for site, copy in held.received.items():
        app.fit(trained := app.holding(copy), app.shares[site], site)
        verdict = verifier.trace({name: tensor.half() for name, tensor in trained.state_dict().items()})
        assert (verdict.accused, verdict.clients[0].basis) == ([f"client-{site}"], "proved")
