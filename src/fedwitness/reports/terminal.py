"""Terminal output. Names and paths come from users, so nothing is read as markup or a control code."""

import json
import os
import sys
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.table import Table


def visible(text: str) -> str:
    """Control codes and direction overrides spelt out, so that a name cannot pass for another."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _write(text: str, stream: TextIO) -> None:
    """Neither a narrow locale nor a reader that has left, as `head` does, may change how a command ends."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str = "") -> None:
    """A result, on standard output."""
    _write(visible(text), sys.stdout)


def progress(text: str) -> None:
    """Progress, a warning or an error, on standard error."""
    _write(visible(text), sys.stderr)


def say_json(document: object) -> None:
    _write(json.dumps(document, indent=2, allow_nan=False), sys.stdout)


def say_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(visible, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as drawn:
        console.print(table)
    _write(drawn.get().removesuffix("\n"), sys.stdout)
