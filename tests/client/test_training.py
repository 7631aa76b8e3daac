import copy
import subprocess
import sys

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedProx
from torch import nn
from torch.nn.functional import cross_entropy

from fedwitness.client.app import Site, make_client_app
from fedwitness.client.training import train_locally
from fedwitness.data import Dataset
from fedwitness.settings.task import TrainingSettings
from fedwitness.simulation import inline_grid
from fedwitness.tensors import digest, norm, state_of

X = torch.rand(33, 2, 6, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(33) % 3


def make_model(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3), *extra, nn.Flatten(), nn.Linear(64, 3))


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize("extra", [nn.ReLU(), Viewing()])
@pytest.mark.parametrize("mu", [0, 0.7])
def test_training_is_gradient_descent_on_the_fedprox_objective(mu, extra):
    model = make_model(extra)
    expected, anchors = copy.deepcopy(model), [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        distance = sum((p - a).square().sum() for p, a in zip(expected.parameters(), anchors, strict=True))
        (cross_entropy(expected(X), Y) + mu / 2 * distance).backward()
        optimizer.step()

    train_locally(model, X, Y, TrainingSettings(epochs=3, batch_size=64, lr=0.1, proximal_mu=mu), seed=0)

    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert all(p.is_contiguous() for p in model.parameters())


@pytest.mark.parametrize(
    ("examples", "settings", "sizes"),
    [
        (33, {"batch_size": 16}, [16, 17]),
        (20, {"batch_size": 16, "epochs": 2}, [16, 4, 16, 4]),
        (20, {"batch_size": 8, "steps": 3}, [8, 8, 8]),
        (3, {"batch_size": 1}, [1, 1, 1]),
        (1, {}, [1]),
    ],
)
def test_batches_never_break_batchnorm(examples, settings, sizes):
    seen = []

    def note(x, y):
        seen.append(len(y))
        return x, y

    model = make_model(nn.Flatten(), nn.BatchNorm1d(64))
    train_locally(model, X[:examples], Y[:examples], TrainingSettings(**settings), 0, transform_batch=note)
    assert seen == sizes


def make_site(name="a", **training):
    data = Dataset(X, Y, X[:5], Y[:5], torch.zeros_like(Y))
    return Site(name, make_model(nn.Dropout()), data, TrainingSettings(batch_size=4, **training))


def test_order_and_dropout_follow_the_site_and_the_round():
    start = state_of(make_site().model)
    results = [digest(make_site(name).train(start, number)) for name, number in ("a1", "a1", "a2", "b1")]
    assert results[0] == results[1] and len(set(results)) == 3


def test_the_app_serves_flowers_own_fedprox():
    start = state_of(make_site().model)

    def distance_moved(mu):
        with inline_grid(make_client_app(lambda context: make_site()), 2) as grid:
            result = FedProx(proximal_mu=mu).start(grid, ArrayRecord(start), 1, train_config=ConfigRecord())
        assert 0 <= result.evaluate_metrics_clientapp[1]["accuracy"] <= 1
        return norm(tensor - start[name] for name, tensor in result.arrays.to_torch_state_dict().items())

    assert 0 < distance_moved(20.0) < 0.7 * distance_moved(0.0)


def test_the_client_imports_nothing_that_knows_a_secret():
    code = "import sys, fedwitness.client.app; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    packages = {name.split(".")[1] for name in modules.split() if name.startswith("fedwitness.")}
    assert "client" in packages and not packages & {"watermark", "server", "evidence", "verification"}
