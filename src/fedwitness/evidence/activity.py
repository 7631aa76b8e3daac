"""What a run's server is doing now. It is no evidence."""

import time
from contextlib import suppress
from typing import Self

from pydantic import Field

from fedwitness.errors import InputError
from fedwitness.evidence.paths import ACTIVITY
from fedwitness.evidence.run_record import RunRecord
from fedwitness.stored import StoredFile

STALE_SECONDS = 20.0  # a server writes the file four times as often


class Activity(StoredFile):
    """What the server last said that it was doing."""

    rounds: int | None  # an app on Flower's classic API does not tell its strategy
    running: bool = True
    doing: str = ""
    waiting_for: list[str] = Field(default_factory=list)
    connected: list[str] = Field(default_factory=list)
    members: list[str] = Field(default_factory=list)
    revoked: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, run: RunRecord) -> Self:
        """Read the run's file. Without a sound one, no server is running."""
        with suppress(InputError):
            live = cls.read(path := run.folder / ACTIVITY)
            live.running &= time.time() - path.stat().st_mtime < STALE_SECONDS
            return live
        return cls(rounds=None if run.wrapped else run.settings.rounds, running=False)
