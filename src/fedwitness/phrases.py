"""Pieces of messages that several packages write."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first names, joined by commas, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
