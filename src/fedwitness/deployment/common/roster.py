"""Who belongs to the federation. A running server follows changes to the file."""

import threading
from pathlib import Path
from typing import Literal

from cryptography.exceptions import UnsupportedAlgorithm
from pydantic import BaseModel, Field, field_validator

from fedwitness.deployment.common.site_keys import as_pem
from fedwitness.errors import InputError
from fedwitness.stored import StoredFile

# Within a federation's folder.
AUTHORITY = "ca.crt"
AUTHORITY_KEY = "ca.key"
ROSTER = "server/federation.json"
SERVER_AUTHORITY = "server/ca.crt"
SERVER_CERTIFICATE = "server/server.crt"
SERVER_KEY = "server/server.key"
KITS = "kits"
APP = "app"


class Member(BaseModel):
    """One site on the roster."""

    public_key: str
    key_made_by: Literal["operator", "site"] | None = None  # older folders do not say
    revoked: bool = False
    kit: str | None = None  # a digest of the files last made for the site

    @field_validator("public_key")
    @classmethod
    def _is_a_key(cls, value: str) -> str:
        try:
            as_pem(value)
        except UnsupportedAlgorithm as error:
            raise ValueError("not a public key") from error
        return value


class Roster(StoredFile):
    """The federation's address and its sites."""

    address: str
    hosts: list[str]  # that the server's certificate names
    sites: dict[str, Member] = Field(default_factory=dict)

    @property
    def active(self) -> list[str]:
        return [name for name, member in self.sites.items() if not member.revoked]


class LiveRoster:
    """Follows the roster's file. One that cannot be read admits nobody: an older state is never used."""

    def __init__(self, federation: Path) -> None:
        self._path = federation / ROSTER
        if not self._path.is_file():
            raise InputError(f"{federation} has no {ROSTER}. Make the folder with `fedwitness provision`.")
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] = ()
        self.current()

    def current(self) -> tuple[Roster, dict[bytes, str]]:
        """The roster, and its names by key in Flower's form. The same objects until the file changes."""
        with self._lock:
            status = self._path.stat()
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            if stamp != self._stamp:
                roster = Roster.read(self._path)
                self._current = roster, {as_pem(m.public_key): name for name, m in roster.sites.items()}
                self._stamp = stamp
            return self._current
