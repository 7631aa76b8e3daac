"""One line of `doctor`."""

from dataclasses import dataclass

from fedwitness.deployment.common.probe import Problem
from fedwitness.errors import InputError


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with a fix if it failed."""

    check: str
    passed: bool | None  # None if it could not be tried
    detail: str
    fix: str | None = None


def failure_of(check: str, error: InputError, fix: str) -> Finding:
    """Turn an error into a failed finding."""
    if isinstance(error, Problem):
        return Finding(check, False, error.what, error.fix)
    return Finding(check, False, str(error), fix)
