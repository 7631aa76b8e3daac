"""Checking where a result goes before the work starts, so that a slip in a path destroys nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.exclusions import keep_from_flower
from fedwitness.files import sync_folder, write_atomically
from fedwitness.signals import sigterm_as_exit

_DRAFT = "fedwitness-draft"  # in a hidden folder beside the result


def check_output(out: Path, suffix: str) -> None:
    """Refuse to replace a file, unless it is named as such a result and belongs to no run."""
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"Cannot write {out}: it must be a file in a folder that exists.")
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"Cannot write {out}: its folder is read-only.")
    if not out.exists():
        return
    if any((folder / paths.LEDGER).exists() for folder in out.resolve().parents[:2]):
        raise InputError(f"{out} is part of a run folder, and would be overwritten.")
    if out.suffix.lower() != suffix:
        raise InputError(f"{out} exists and is not named {suffix}, so it is left as it is.")


def check_new_folder(out: Path, runs: Iterable[Path]) -> Path:
    """Refuse a folder that is not empty, or that lies inside one of the runs."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose a new one.")
    if any(out.resolve().is_relative_to(run.resolve()) for run in runs):
        raise InputError(f"{out} is inside the run folder. Choose a place outside it.")
    return out.resolve()


def write_folder(out: Path, files: Iterable[tuple[str | Path, bytes]]) -> None:
    """Writes the new folder `out`, whole or not at all. What a killed call left beside it is removed."""
    keep_from_flower(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(out.parent)
    with (
        sigterm_as_exit(),
        tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.", suffix=".partial") as scratch,
        FileLock(Path(scratch, paths.LOCK)),
    ):
        (draft := Path(scratch, _DRAFT)).mkdir(mode=0o700)
        for name, content in files:
            (draft / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(draft / name, content)
        draft.replace(out)
    sync_folder(out.parent)


def _remove_abandoned(parent: Path) -> None:
    for scratch in parent.glob(".*.partial"):
        # A draft that is locked is still being written, and one that we cannot open is another user's.
        with suppress(Timeout, OSError):
            if (scratch / _DRAFT).is_dir() or any(scratch.glob(f"**/{paths.MARK_KEY}")):
                with FileLock(scratch / paths.LOCK, timeout=0):
                    shutil.rmtree(scratch)
