"""The conditions that a site names when it starts."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Terms:
    """One start's conditions. `StandingTerms` adds those of earlier starts."""

    epsilon: float | None = None
    delta: float | None = None
    max_grad_norm: float | None = None
    amend: bool = False  # lets the account take a looser budget, or other code
    pin: Path | None = None


NO_TERMS = Terms()
