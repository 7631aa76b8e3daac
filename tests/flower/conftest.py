import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """A third of these tests' time, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
