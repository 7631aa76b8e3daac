"""A scenario's result file: its tables, and the code, settings and machines that they came from."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedwitness.errors import InputError
from fedwitness.stored import StoredFile

FOLDER = Path("benchmarks/results")


class Origin(BaseModel):
    """Where and when something was measured. Without a commit, its age is unknown."""

    model_config = ConfigDict(frozen=True)

    commit: str | None = None
    dirty: bool = False  # the code had changes that were not committed
    date: str | None = None
    hardware: str


class Batch(Origin):
    """Measurements with one origin. In a transcribed result, the keys are the docs' names for tables."""

    keys: list[str]
    tables: list[str] = Field(default_factory=list)  # those that rest on it, if a scenario has parts


class Table(BaseModel):
    columns: list[str]
    rows: list[list[Any]]

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row needs one value for each column")
        return self

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


class Result(StoredFile):
    scenario: str
    transcribed: str | None = None  # says where the figures were copied from, if no run wrote them
    size: str
    seeds: list[int]
    needs_data: bool
    settings: dict[str, list[Any]] = Field(default_factory=dict)  # every value that each was given
    measurements: list[Batch]
    tables: dict[str, Table]

    @property
    def command(self) -> str:
        """The command that measures it again."""
        words = ["fedwitness bench", self.scenario, *["--data DATA"] * self.needs_data]
        words += [f"--size {self.size}"] * (self.size != "standard")
        return " ".join(words + [f"--seed {seed}" for seed in self.seeds])

    def origins(self, table: str) -> list[Batch]:
        """The measurements that a table may rest on."""
        own = [each for each in self.measurements if table in each.tables]
        return own or [each for each in self.measurements if not self.transcribed or table in each.keys]

    def completed_by(self, older: "Result") -> "Result":
        """This result of some of a scenario's parts, with the tables of the others from an older one."""
        if (self.size, self.seeds) != (older.size, older.seeds):
            raise InputError(f"The recorded tables of the other parts are from `{older.command}`. Use that.")
        kept = [table for table in older.tables if table not in self.tables]
        origins = [each for each in older.measurements if any(each in older.origins(name) for name in kept)]
        settings = {
            name: [*values, *(each for each in self.settings.get(name, []) if each not in values)]
            for name, values in older.settings.items()
        }
        merged = {
            "transcribed": None if all(each.tables for each in origins) else older.transcribed,
            "needs_data": self.needs_data or older.needs_data,
            "settings": self.settings | settings,
            "measurements": origins + self.measurements,
            "tables": older.tables | self.tables,
        }
        return self.model_copy(update=merged)

    def as_bytes(self) -> bytes:
        return f"{_json(self.model_dump())}\n".encode()


def batches(origins: Mapping[str, Origin], tables: Sequence[str] = ()) -> list[Batch]:
    """Group measurements' keys by their origin."""
    return [
        Batch(
            **origin.model_dump(),
            keys=[key for key in origins if origins[key] == origin],
            tables=list(tables),
        )
        for origin in dict.fromkeys(origins.values())
    ]


def in_checkout(path: Path) -> Path:
    """`path`, which every checkout has. It is refused if the working folder lacks it."""
    if not path.exists():
        raise InputError(f"There is no {path} here. Run this in the root of a checkout of fedwitness.")
    return path


def recorded_file(scenario: str) -> Path:
    """The place of a scenario's committed result."""
    return in_checkout(FOLDER) / f"{scenario}.json"


def recorded(scenario: str) -> Result | None:
    """A scenario's committed result, if it has one."""
    file = recorded_file(scenario)
    return Result.read(file) if file.exists() else None


def _json(value: Any, indent: str = "") -> str:
    """JSON with each innermost list on one line, so that a diff shows a table by its rows."""
    inner = f"{indent} "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{_json(key)}: {_json(each, inner)}" for key, each in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        return "[\n" + ",\n".join(inner + _json(each, inner) for each in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)
