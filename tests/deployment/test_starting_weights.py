"""No site can rebuild a deployment's unmarked starting model."""

import pytest
import safetensors.torch
import torch
from runs import small_settings
from scipy import stats

from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.serving import open_deployed_run
from fedwitness.deployment.provisioning.folder import provision
from fedwitness.models import build_model
from fedwitness.models.secret_start import secret_weights
from fedwitness.settings.task import ModelSettings

SEEDED = """
import torch
from torch import nn

def make():
    torch.manual_seed(7)
    model = nn.Sequential(nn.Flatten(), *(nn.Linear(144, 144) for _ in range(4)), nn.Linear(144, 10))
    nn.init.orthogonal_(model[2].weight)
    nn.init.trunc_normal_(model[3].weight, std=0.02)
    nn.init.normal_(model[4].weight, 0.01, 0.03)
    return model

def pretrained():
    model = make()
    nn.init.eye_(model[2].weight)
    return model
"""


def opened(folder, settings):
    with open_deployed_run(folder, settings, Task.of_server(settings)).run as run:
        return run.weights(0)


def correlation(first, second):
    return abs(float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]))


@pytest.mark.unseeded
def test_the_start_follows_from_no_seed_and_a_resume_keeps_it(tmp_path, caplog):
    settings = small_settings(data={"train_limit": 50})
    start, other = opened(tmp_path / "one", settings), opened(tmp_path / "two", settings)
    for guess in (Task.of_server(settings).model.state_dict(), other):
        assert correlation(start["fc.weight"], guess["fc.weight"]) < 0.03
    assert opened(tmp_path / "one", settings)["fc.weight"].equal(start["fc.weight"])
    assert not caplog.records


@pytest.mark.unseeded
def test_a_factorys_own_seed_fixes_nothing_and_its_distributions_stay(tmp_path):
    (tmp_path / "seeded_net.py").write_text(SEEDED)
    settings = ModelSettings(factory="seeded_net:make", folder=tmp_path)
    public, secret = build_model(settings, (144,), 10).state_dict(), secret_weights(settings, (144,), 10)
    for name in ("1.weight", "2.weight", "3.weight", "4.weight"):
        assert correlation(public[name], secret[name]) < 0.05
        assert stats.ks_2samp(public[name].flatten(), secret[name].flatten()).pvalue > 1e-9
    torch.testing.assert_close(secret["2.weight"] @ secret["2.weight"].T, torch.eye(144))


def test_weights_that_the_code_fixes_are_warned_of(tmp_path, caplog):
    (tmp_path / "fixed_net.py").write_text(SEEDED)
    model = {"factory": "fixed_net:pretrained", "folder": tmp_path}
    start = opened(tmp_path / "run", small_settings(data={"train_limit": 50}, model=model))
    assert start["2.weight"].equal(torch.eye(144)) and "such as 2.weight" in caplog.text


def test_given_weights_are_used_and_no_kit_has_them_or_the_seed(tmp_path):
    given = build_model(ModelSettings(), (1, 12, 12), 10, seed=5).state_dict()
    safetensors.torch.save_file(given, file := tmp_path / "private-start.safetensors")
    settings = small_settings(seed=987654321, data={"train_limit": 50}, model={"weights": file})
    assert opened(tmp_path / "run", settings)["fc.weight"].equal(given["fc.weight"])
    provision(settings, tmp_path / "fed", "127.0.0.1:9092", ["a"])
    sent = [path.read_bytes() for path in (tmp_path / "fed").rglob("*") if path.is_file()]
    for secret in (b"987654321", b"private-start", given["fc.weight"].numpy().tobytes()[:64]):
        assert sent and not any(secret in content for content in sent)
