"""What git knows about the code that is measured."""

import re
import subprocess
from pathlib import Path

import fedwitness
from fedwitness.errors import InputError

SOURCES = {"fedwitness": "src", "fedwitness_benchmarks": "benchmarks/src"}


def git(*arguments: str, folder: Path = Path()) -> str | None:
    """The output of a git command, or None if it fails or there is no git."""
    try:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.decode()
    except (OSError, subprocess.CalledProcessError):
        return None


def revision_of(root: Path) -> tuple[str | None, bool]:
    """The commit of the checkout at `root`, if it is one, and whether its code has uncommitted changes."""
    head = git("rev-parse", "HEAD", folder=root) if (root / ".git").exists() else None
    if head is None:
        return None, False
    return head.strip(), git("status", "--porcelain", "--", *SOURCES.values(), folder=root) != ""


def running_revision(stated: str | None = None) -> tuple[str | None, bool]:
    """`revision_of` the running code, or else the commit that the user states.

    Git can tell only if both packages run from one checkout.
    """
    if stated is not None and not re.fullmatch(r"[0-9a-f]{7,64}", stated):
        raise InputError(f"{stated!r} is not the hash of a commit. `git rev-parse HEAD` prints one.")
    root = Path(fedwitness.__file__).resolve().parents[2]
    together = Path(__file__).resolve().is_relative_to(root / SOURCES["fedwitness_benchmarks"])
    commit, dirty = revision_of(root) if together else (None, False)
    if commit and stated and not commit.startswith(stated):
        raise InputError(f"The running code is at {commit[:7]}, not {stated}. Leave out --commit.")
    return commit or stated, dirty
