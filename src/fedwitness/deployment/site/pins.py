"""The code and settings that a site has approved, in a TOML file that its staff can read and edit."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError

from fedwitness.client.site import Refusal
from fedwitness.deployment.common.code import Code
from fedwitness.deployment.common.probe import Problem
from fedwitness.deployment.site.work import CHANGING, Work, differences, without
from fedwitness.encoding import listed
from fedwitness.errors import InputError
from fedwitness.files import reading, write_atomically
from fedwitness.settings.schema import read_toml

NEW_FILE = f"""\
# What this site has approved. It refuses other code, and any setting that is changed, added or left out.
# Edit a value to approve it. Delete `code` or a whole table, and what comes next is pinned in its place.

# Patterns of the settings that may change: round numbers, and the keys of Flower's secure aggregation.
free = {json.dumps(CHANGING)}
"""
CHANGES_SHOWN = 5

logger = logging.getLogger(__name__)


class Approved(BaseModel):
    """The contents of a file of pins."""

    model_config = ConfigDict(extra="forbid")

    free: list[str] = CHANGING
    code: str | None = None
    files: dict[str, str] = {}  # only to say which of them changed
    settings: dict[str, Any] | None = None
    messages: dict[str, dict[str, Any]] = {}


class Pins:
    """Holds code and messages against a file, which it reads each time, and pins what that does not have."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        """Start the file, if there is none or it is empty."""
        if not self.path.parent.is_dir():
            raise InputError(f"Cannot create {self.path}: its folder does not exist.")
        if not self.path.exists() or not self.path.read_bytes().strip():
            write_atomically(self.path, NEW_FILE.encode())

    def check_code(self, code: Code) -> bool:
        """Raise InputError if other code is pinned. False if none is."""
        approved = self._read() if self.path.exists() else Approved()
        if approved.code is not None and approved.code.strip().lower() != code.digest:
            names = list(differences(approved.files, code.files)) if approved.files else []
            where = f": it differs in {listed(names)}" * bool(names)
            what = f"The kit's code is not the code that {self.path} pins{where}."
            raise Problem("model", what, f'Read it, and to approve it, set code = "{code.digest}" there.')
        return approved.code is not None

    def hold_code(self, code: Code) -> None:
        """Raise InputError if other code is pinned, and otherwise pin this."""
        if not self.check_code(code):
            self._add({"code": code.digest, "files": code.files}, f"the code {code.digest[:16]}")
        elif self._read().files != code.files:
            with suppress(InputError):  # the site's staff may keep the file read-only
                self._add({"files": code.files}, "each file of the approved code")

    def hold(self, work: Work, has_model: bool) -> None:
        """Raise Refusal if the work differs from what is pinned, and otherwise pin what is new in it."""
        approved, kind = self._read(), work.type + " without a model" * (not has_model)
        settings, message = (without(each, approved.free) for each in (work.settings, work.message))
        changes = [
            change
            for pinned, given in ((approved.settings, settings), (approved.messages.get(kind), message))
            if pinned is not None
            for change in differences(without(_flat(pinned), approved.free), given).values()
        ]
        if changes:
            more = f"; and {len(changes) - CHANGES_SHOWN} more" * (len(changes) > CHANGES_SHOWN)
            logger.warning("To approve what the server asks for, edit %s. That needs no restart.", self.path)
            raise Refusal(f"the site has pinned other settings: {'; '.join(changes[:CHANGES_SHOWN])}{more}")
        if approved.settings is None:
            self._add({"settings": settings}, "the server's settings")
        if kind not in approved.messages:
            self._add({"messages": approved.messages | {kind: message}}, f"the message of type {kind}")

    def _read(self) -> Approved:
        try:
            return Approved.model_validate(read_toml(self.path))
        except ValidationError as error:
            first = error.errors()[0]
            problem = (
                "a setting belongs under [settings]" if first["type"] == "extra_forbidden" else first["msg"]
            )
            raise InputError(
                f"{self.path} cannot be used: {'.'.join(map(str, first['loc']))}: {problem}."
            ) from None

    def _add(self, members: Mapping[str, Any], what: str) -> None:
        with reading(self.path):
            document = tomlkit.parse(self.path.read_text("utf-8-sig"))
        document.update(members)
        try:
            write_atomically(self.path, tomlkit.dumps(document).encode())
        except OSError as error:
            raise InputError(
                f"Cannot pin {what} in {self.path}: {error.strerror}. To approve that, have the file say:\n"
                + tomlkit.dumps(members)
            ) from error
        logger.warning("Pinned %s in %s.", what, self.path)


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give the values by dotted key, since TOML reads a name with a full stop as a table."""
    flat = dict[str, Any]()
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
