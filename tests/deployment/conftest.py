import pytest


@pytest.fixture(autouse=True)
def no_web_proxy(monkeypatch):
    """A site honours HTTPS_PROXY, and these tests stay on loopback."""
    monkeypatch.setenv("no_proxy", "*")
