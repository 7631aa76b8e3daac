"""The conditions that a site names when it starts."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Terms:
    """One start's conditions. `StandingTerms` adds those of earlier starts."""

    epsilon: float | None = None
    delta: float | None = None
    max_grad_norm: float | None = None
    amend: bool = False  # allows looser terms than the stored ones, and other code under a privacy account
    pin: Path | None = None
    secure: bool | None = None
    min_sites: int | None = None  # implies `secure`


NO_TERMS = Terms()
