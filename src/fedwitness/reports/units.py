"""Figures as people read them."""

from rich.filesize import decimal as size

__all__ = ["duration", "percent", "size"]

NOTHING = "\N{EN DASH}"


def duration(seconds: float) -> str:
    """A time in the unit that suits it, from milliseconds to hours."""
    if not seconds:
        return NOTHING
    for unit, length, limit in (("ms", 1e-3, 0.9995), ("s", 1, 600), ("min", 60, 36_000)):
        if seconds < limit:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 3600:.1f} h"


def percent(share: float | None) -> str:
    """A share as a percentage, or a placeholder if there is none."""
    return NOTHING if share is None else f"{share:.1%}"
