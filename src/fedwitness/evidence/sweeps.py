"""A sweep: a parent folder that holds one ordinary run for each choice of settings and each seed."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, JsonValue, PositiveInt, ValidationError

from fedwitness.errors import InputError
from fedwitness.files import reading, write_atomically

PLAN = "sweep.json"
LONGEST_NAME = 100  # well within any file system's limit
_PART = r"[\w=,+-][\w=,+.-]*"

Choice = dict[str, JsonValue]  # the value of each key that is varied; None leaves the key out


class Trial(BaseModel):
    """One run of a sweep."""

    folder: Annotated[str, Field(pattern=f"^{_PART}/{_PART}$")]
    choice: Choice
    seed: int
    rounds: PositiveInt | None  # None where an app decides
    finished: bool = False
    problem: str | None = None  # what stopped it


class Plan(BaseModel):
    """The runs that the latest `fedwitness sweep` into a folder was asked for. It is no evidence."""

    trials: Annotated[list[Trial], Field(min_length=1)]

    @staticmethod
    def read(folder: Path) -> "Plan":
        """Read a sweep's plan, or raise InputError."""
        try:
            with reading(folder / PLAN):
                return Plan.model_validate_json((folder / PLAN).read_text(encoding="utf-8-sig"))
        except (ValidationError, UnicodeDecodeError):
            raise InputError(
                f"{folder / PLAN} is damaged. Run the sweep again, which writes it anew."
            ) from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / PLAN, self.model_dump_json(indent=1).encode())


def is_sweep(folder: Path) -> bool:
    """Whether a sweep was started in the folder."""
    return (folder / PLAN).is_file()


def shown(value: JsonValue) -> str:
    """A varied value, as a table's cell."""
    if value is None:
        return "not set"
    if isinstance(value, dict) and value:
        return " ".join(_pairs(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _pairs(table: dict[str, JsonValue], prefix: str = "") -> Iterator[str]:
    for key, value in sorted(table.items()):
        if isinstance(value, dict) and value:
            yield from _pairs(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={shown(value)}"


def trial_folder(choice: Choice, seed: int) -> str:
    """Name a run's folder by its values alone, so that a wider sweep finds the runs of a narrower one."""
    name = ",".join(f"{key}={shown(choice[key])}" for key in sorted(choice)) or "as-configured"
    safe = re.sub(r"[^a-z0-9=,+._-]+", "_", name.lower()).lstrip(".")[:LONGEST_NAME]
    # 1 and "1" are shown alike, and a comma may be a value's own.
    if safe != name or any(
        isinstance(v, str) and not re.fullmatch(r"[a-z][^,]*", v) for v in choice.values()
    ):
        safe += "-" + hashlib.sha256(json.dumps(choice, sort_keys=True).encode()).hexdigest()[:8]
    return f"{safe}/seed-{seed}"
