"""Settings as they are typed on the command line: KEY=VALUE, and KEY=VALUE,VALUE."""

import re
import tomllib
from collections.abc import Iterable
from datetime import date, time
from typing import Any

from fedwitness.errors import InputError

LONGEST = 10_000  # characters. Parsing a list tries each comma, and the time grows with their square.
OPENINGS = ("[", "{", '"', "'")


def parse_changes(texts: Iterable[str]) -> dict[str, Any]:
    """Read each KEY=VALUE of `--set`. A value is TOML, or else a string. An empty one gives None."""
    changes: dict[str, Any] = {}
    for key, text in (_split("--set", each) for each in texts):
        changes.pop(key, None)  # so that the last one given is also applied last
        changes[key] = _value(f"--set {key}", text)
    return changes


def parse_choices(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Read each KEY=VALUE,VALUE of `--vary`. A comma in a list, table or quoted text divides nothing."""
    choices: dict[str, list[Any]] = {}
    for key, text in (_split("--vary", each) for each in texts):
        values, pending = choices.setdefault(key, []), list[str]()
        pieces = text.split(",")
        for at, piece in enumerate(pieces, start=1):
            pending.append(piece)
            try:
                value, pending = _value(f"--vary {key}", ",".join(pending)), []
            except InputError:
                if at == len(pieces):
                    raise
                continue
            if value in values:
                raise InputError(f"--vary {key} has the value {value!r:.60} twice.")
            values.append(value)
    return choices


def _split(option: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise InputError(f"{option} takes KEY=VALUE, such as training.lr=0.1, not {text!r:.60}.")
    if len(text) > LONGEST:
        raise InputError(f"{option} {key:.60} is over {LONGEST:,} characters long, the limit.")
    return key.strip(), value


def _value(where: str, text: str) -> Any:
    text = text.strip()
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?", text):  # a number to Python, though not to TOML
        return float(text)
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError) as error:
        if text.startswith(OPENINGS):
            raise InputError(
                f"{where}: {text!r:.60} is not a TOML value. Within a list or a table, text needs quotation "
                "marks, and the shell needs others around the whole."
            ) from error
        return text or None
    return text if isinstance(value, date | time) else value
