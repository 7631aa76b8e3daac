"""Checking where a result goes before the work starts, so that a slip in a path destroys nothing."""

import os
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence import paths


def check_output(out: Path, suffix: str) -> None:
    """An existing file is replaced only if it is named as such a result, and belongs to no run."""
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
