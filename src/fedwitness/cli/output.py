"""Terminal output. Names and paths come from users, so nothing is read as markup or a control code."""

import json
import sys

from rich.console import Console
from rich.table import Table


def _inert(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    """A result, on standard output."""
    print(_inert(text), flush=True)


def progress(text: str) -> None:
    """Progress, a warning or an error, on standard error."""
    print(_inert(text), file=sys.stderr, flush=True)


def say_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def say_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_inert, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
