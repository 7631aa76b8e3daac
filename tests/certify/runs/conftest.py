import pytest
from certify.runs.convex import GROUPED, convex_settings

from fedwitness.simulation.simulate import simulate


@pytest.fixture(scope="session")
def convex_run(tmp_path_factory):
    return simulate(convex_settings(), tmp_path_factory.mktemp("convex") / "run")


@pytest.fixture(scope="session")
def grouped_run(tmp_path_factory):
    settings = convex_settings(**GROUPED)
    return simulate(settings, tmp_path_factory.mktemp("grouped") / "run")


@pytest.fixture
def train(tmp_path):
    """Trains a short convex run with these changes, into a new folder."""

    def run(**changes):
        settings = convex_settings(**{"rounds": 2, "clients": {"count": 3}} | changes)
        return simulate(settings, tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}")

    return run
