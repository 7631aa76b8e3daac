"""Collects the settings that a scenario gives its runs, for its result file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

Log = dict[str, list[Any]]  # the values of each dotted key

_open_logs: list[Log] = []


@contextmanager
def collecting(log: Log) -> Iterator[Log]:
    """Add to `log` whatever is noted inside this block."""
    _open_logs.append(log)
    try:
        yield log
    finally:
        _open_logs.pop()


def note(table: Mapping[str, Any], prefix: str = "") -> None:
    """Note a table of settings, if they are being collected."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            note(value, f"{prefix}{key}.")
        elif _open_logs:
            extend(_open_logs[-1], {prefix + key: [_portable(value)]})


def extend(log: Log, more: Log) -> None:
    """Add to `log` the values that it lacks."""
    for key, values in more.items():
        known = log.setdefault(key, [])
        known += [value for value in values if value not in known]


def _portable(value: Any) -> Any:
    """A JSON value, with paths cut to their last part, since results are published."""
    if isinstance(value, list | tuple):
        return [_portable(each) for each in value]
    if isinstance(value, PurePath) or (isinstance(value, str) and PurePath(value).is_absolute()):
        return PurePath(value).name
    return json.loads(json.dumps(value, default=str))
