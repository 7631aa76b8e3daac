"""Terminal output. Names and paths come from users, so nothing is read as markup or a control code."""

import csv
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO, cast


def one_line(text: str) -> str:
    """The text with line breaks, control codes and direction overrides spelt out, so no name can be faked."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def visible(text: str) -> str:
    """`one_line`, but for our own line breaks. One that came with the command's arguments is never ours."""
    for name in sorted({part for each in sys.argv[1:] for part in re.split("[/=]", each) if "\n" in part}):
        text = text.replace(name, one_line(name))
    return "\n".join(map(one_line, text.split("\n")))


class PlainFormatter(logging.Formatter):
    """Formats log records with their control codes spelt out."""

    def format(self, record: logging.LogRecord) -> str:
        """The record's text, made safe for a terminal."""
        return visible(super().format(record))


class _TimedStream:
    """A text stream that puts the time before each line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._in_line, self.was_used = stream, False, False

    def write(self, text: str) -> int:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            self._stream.write(line if self._in_line else f"{now} {line}")
            self._in_line, self.was_used = not line.endswith("\n"), True
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def timed_log() -> Iterator[None]:
    """Put the time, as the ledger writes it, before each line on standard error, whoever prints it."""
    with redirect_stderr(cast(TextIO, stream := _TimedStream(sys.stderr))):
        try:
            yield
        except BaseException:
            if stream.was_used:  # the error that follows has no time of its own
                progress("Stopping.")
            raise


def _write(text: str, stream: TextIO) -> None:
    """Print the text, and never fail on a narrow locale or a reader that has left, as `head` does."""
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str = "") -> None:
    """Print a result on standard output."""
    _write(visible(text), sys.stdout)


def progress(text: str) -> None:
    """Print progress, a warning or an error on standard error."""
    _write(visible(text), sys.stderr)


def complain(problem: str) -> None:
    """Print a problem on standard error. Further lines are indented, so that none passes for a result."""
    progress(re.sub(r"\n(?! )", "\n  ", visible(f"error: {problem}")))


def say_json(document: object, indent: int | None = 2) -> None:
    """Print a result as JSON."""
    _write(json.dumps(document, indent=indent, allow_nan=False), sys.stdout)


def say_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a result as CSV. Give each name that a user chose as `spreadsheet_text` makes it."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([header, *rows])
    _write(text.getvalue().removesuffix("\n"), sys.stdout)


def spreadsheet_text(name: str) -> str:
    """The name, after an apostrophe if a spreadsheet could take it for a formula, a number or a date."""
    return one_line(name if name[:1].isalpha() else f"'{name}")


def say_table(header: list[str], rows: list[list[str]]) -> None:
    """Print a result as a table."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(one_line, header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(one_line, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as drawn:
        console.print(table)
    _write(drawn.get().removesuffix("\n"), sys.stdout)
