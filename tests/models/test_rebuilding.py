"""A factory that is given to a wrapper is found and tried before round 1."""

import importlib
import sys

import pytest
from flwr.serverapp.strategy import FedAvg

from fedwitness import InputError, WitnessStrategy, load_settings
from fedwitness.evidence.reading import Evidence
from fedwitness.server.host import Host
from fedwitness.settings import parse_settings

CODE = """
from torch import nn

def make(width=32, between=nn.ReLU):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), between(), nn.Linear(width, 4))

def wider():
    return make(48)

def smoother():
    return make(between=nn.Sigmoid)
"""


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    (tmp_path / "given_task.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)

    def wrapped(factory):
        model, settings = importlib.import_module("given_task").make(), {"model": {"factory": factory}}
        WitnessStrategy(FedAvg(), model, (1, 8, 8), tmp_path / "run", settings=settings).close()
        return Evidence.open(tmp_path / "run")

    yield wrapped
    sys.modules.pop("given_task", None)


def test_the_run_keeps_a_factory_from_wherever_the_app_imports_it(wrap):
    assert wrap("given_task:make").fixed_file("model/given_task.py") == CODE.encode()


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("given_task:mkae", "no attribute 'mkae'"),
        ("gievn_task:make", "has no module gievn_task"),
        ("given_task:wider", "another model"),
        ("given_task:smoother", "outputs are not the app's"),
        ("__main__:make", "no later command"),
    ],
)
def test_a_factory_that_release_could_not_use_is_refused(wrap, tmp_path, factory, cause):
    with pytest.raises(InputError, match=cause):
        wrap(factory)
    assert not (tmp_path / "run").exists()


def test_a_configurations_factory_lies_beside_its_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text('tool.flwr.app.components = {serverapp = "a", clientapp = "b"}')
    (tmp_path / "f.toml").write_text('app.path = "."\nmodel.factory = "task:make"')
    host = Host(load_settings(tmp_path / "f.toml"), tmp_path / "run", False, print)
    assert host.settings_over(parse_settings({})).model.folder == tmp_path
