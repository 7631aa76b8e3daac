"""The code that a kit runs, by its digests."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Code:
    """The digest of all the code, as the ledger has it, and the SHA-256 of each file by its name in a kit."""

    digest: str
    files: dict[str, str]

    @classmethod
    def of(cls, digest: str, files: Mapping[str, bytes]) -> Self:
        return cls(digest, {name: hashlib.sha256(content).hexdigest() for name, content in files.items()})
