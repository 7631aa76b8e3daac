"""A run has one process that trains it. Others may still add to its ledger, in turns."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwitness.evidence import paths


def is_locked(folder: Path) -> bool:
    """Whether a process is training or pruning the run. This changes nothing in the folder."""
    try:
        with (folder / paths.LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def holding(ledger: Path) -> Iterator[None]:
    """Keep every other writer from the ledger for the length of the block. Readers need no lock."""
    with ledger.open("r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it from a forked child
