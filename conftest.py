"""Runs and a command line that many tests share."""

import gc
import os
import random
import shutil
import sys
import zlib
from contextlib import nullcontext
from dataclasses import dataclass

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.update(HF_HUB_OFFLINE="1")  # bitsandbytes and PEFT would otherwise ask the hub for files

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller, which runs no test
        return (yield)
    gc.disable()  # what the test files import is no garbage, and searching it would take seconds
    import torch
    from hypothesis import settings

    torch.set_num_threads(1)
    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
    settings.load_profile("seeded")
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def seeded(name):
    """Makes keys, noise and the global random streams follow from a name, so that a failure repeats."""
    import numpy as np
    import torch

    from fedwitness.randomness import _seeded

    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(zlib.crc32(name.encode()))
    return _seeded(name)


class SeededFixtures:
    """Seeds each shared fixture by its own name, so that it is the same whichever test asks first."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef, request):
        if fixturedef.scope == "function":
            return (yield)
        with seeded(f"{request.node.nodeid} {fixturedef.argname} {request.param_index}"):
            return (yield)


def pytest_configure(config):
    config.addinivalue_line("markers", "unseeded: asserts secrecy or freshness, so it needs real randomness")
    config.pluginmanager.register(SeededFixtures())  # this file's own hooks miss the session's fixtures


@pytest.fixture(autouse=True)
def seeded_secrets(request):
    with nullcontext() if request.node.get_closest_marker("unseeded") else seeded(request.node.nodeid):
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keeps what earlier files imported out of the collector's way. Flower calls it for each record."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """A finished run of `small_settings()`. Read it only; `run` is a copy to change."""
    from runs import small_settings

    from fedwitness.simulation.simulate import simulate

    return simulate(small_settings(), tmp_path_factory.mktemp("shared") / "run")


@pytest.fixture
def run(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "run")


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `fedwitness ARGUMENTS` in this process."""
    from fedwitness.cli import main

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedwitness", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return call
