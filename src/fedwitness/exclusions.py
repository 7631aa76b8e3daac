"""The files of a Flower app's folder that its owner keeps from the sites."""

import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from pathspec import GitIgnoreSpec

from fedwitness.errors import InputError
from fedwitness.files import reading

PROJECT, IGNORE = "pyproject.toml", ".gitignore"

logger = logging.getLogger(__name__)


def ignored(folder: Path, names: Collection[str]) -> set[str]:
    """Those of `names` that a .gitignore in `folder`, or in a folder on the way to them, matches."""
    found = set()
    for parent in {parent for name in names for parent in PurePosixPath(name).parents}:
        if spec := _ignoring(folder / parent):
            prefix = f"{parent}/" * bool(parent.parts)
            found |= {n for n in names if n.startswith(prefix) and spec.match_file(n.removeprefix(prefix))}
    return found


def matched(app: Mapping[str, Any], key: str, names: Collection[str]) -> set[str]:
    """Those of `names` that the patterns under `key` of the table [tool.flwr.app] match."""
    patterns = app.get(key, [])
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise InputError(f"{key} in the app's {PROJECT} must be a list of patterns.")
    return set(filter(_spec(patterns, key).match_file, names))


def keep_from_flower(folder: Path) -> None:
    """Lists `folder` in the .gitignore of each Flower app that it lies in, unless that app excludes it.

    `flwr build` and `flwr run` would send its ledger and code to every site. They read no other .gitignore.
    """
    folder = folder.resolve()
    for parent in folder.parents:
        if (app := _app_in(parent)) is None:
            continue
        name, path = folder.relative_to(parent).as_posix(), parent / IGNORE
        if _ignoring(parent).match_file(f"{name}/*") or matched(app, "fab-exclude", [f"{name}/*"]):
            continue
        try:
            with path.open("ab") as file:
                file.write(os.fsencode("\n" * bool(file.tell()) + f"/{_escaped(name)}/\n"))
        except OSError as error:
            raise InputError(
                f"{folder} lies in a Flower app's folder, which is sent to every site, and {path} cannot be "
                f"written to leave it out: {error.strerror}. Choose a place outside {parent}."
            ) from error
        logger.warning("%s now lists %s, so that Flower does not send that folder to the sites.", path, name)


def _escaped(name: str) -> str:
    """A pattern for that name. A wildcard stands for each character that Flower would misread."""
    return "".join(f"\\{c}" if c in "[]*?\\" else c if c.isprintable() else "?" for c in name)


def _app_in(folder: Path) -> dict[str, Any] | None:
    try:
        return dict(tomllib.loads((folder / PROJECT).read_text("utf-8-sig"))["tool"]["flwr"]["app"])
    except (OSError, ValueError, LookupError, TypeError):  # then Flower cannot build it either
        return None


def _ignoring(folder: Path) -> GitIgnoreSpec:
    with reading(path := folder / IGNORE):
        text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
    return _spec(text.splitlines(), str(path))


def _spec(patterns: list[str], source: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(map(str.strip, patterns))
    except (ValueError, re.error) as error:
        raise InputError(f"{source} has a pattern that cannot be used: {error}") from error
