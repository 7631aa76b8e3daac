import pytest


@pytest.fixture(autouse=True)
def no_web_proxy(monkeypatch):
    """A site honours HTTPS_PROXY, and these tests stay on loopback."""
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path_factory):
    """A site keeps its terms there."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
