"""What a scenario is given: its folders, resumable measurements, tables and plots."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure

from fedwitness.errors import InputError
from fedwitness.files import write_atomically
from fedwitness_benchmarks import settings_log
from fedwitness_benchmarks.results import Batch, Origin, Result, Table, batches

Value = TypeVar("Value")


class Unfinished(Exception):
    """The scenario needs measurements that this process leaves to others. The argument lists their keys."""


@dataclass(frozen=True)
class Bench:
    out: Path
    data_folder: Path | None
    size: str  # "smoke" for tests, "standard" for the docs' figures, "full" for the papers' own sizes
    seeds: Sequence[int]
    say: Callable[[str], None]
    only: Sequence[str] = ()  # patterns for the keys to measure; none means all
    revision: tuple[str | None, bool] = (None, False)  # the code's commit, and whether it has changes
    # What the result file will hold. A copy made with `replace` adds to the same.
    _origins: dict[str, Origin] = field(default_factory=dict)
    _settings: settings_log.Log = field(default_factory=dict)
    _tables: dict[str, Table] = field(default_factory=dict)
    _parts: list[Batch] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)  # the keys that unfinished parts lack

    def run(self, name: str, scenario: Callable[["Bench"], None]) -> Result:
        """Run a scenario, and return its tables with their origins."""
        with settings_log.collecting(self._settings):
            scenario(self)
        return Result(
            scenario=name,
            size=self.size,
            seeds=list(self.seeds),
            needs_data=self.data_folder is not None,
            settings=dict(sorted(self._settings.items())),
            measurements=batches(self._origins) + self._parts,
            tables=self._tables,
        )

    def in_parts(self, *parts: Callable[["Bench"], None]) -> None:
        """Run parts that share no measurement. One that is finished has its tables, whatever others lack."""
        for part in parts:
            own = replace(self, _origins={}, _tables={})
            try:
                part(own)
            except Unfinished as unfinished:
                self.waiting.extend(unfinished.args[0])
            else:
                self._tables.update(own._tables)
                self._parts.extend(batches(own._origins, list(own._tables)))
        if not self._tables:
            raise Unfinished(self.waiting)

    def data(self, name: str) -> Path:
        """`name`.npz, or the folder `name`, in the data folder."""
        if self.data_folder is None:
            raise InputError(f"This scenario needs --data, a folder that holds {name}.npz or {name}/.")
        for path in (self.data_folder / f"{name}.npz", self.data_folder / name):
            if path.exists():
                return path
        raise InputError(f"{self.data_folder} holds neither {name}.npz nor {name}/.")

    def measure(self, key: str, compute: Callable[[], Value]) -> Value:
        """`compute()`, which returns JSON values, unless an earlier call already stored it under `key`."""
        return self.measure_all({key: compute})[key]

    def measure_all(self, computations: Mapping[str, Callable[[], Value]]) -> dict[str, Value]:
        """Independent measurements, which processes that share the folder divide among themselves.

        Only a process that then finds all of them stored goes on. The others get Unfinished.
        """
        for key, compute in computations.items():
            if not self.only or any(fnmatchcase(key, pattern) for pattern in self.only):
                self._take(key, compute)
        if missing := [key for key in computations if not self._path(key).exists()]:
            raise Unfinished(missing)
        return {key: self._stored(key) for key in computations}

    def _path(self, key: str) -> Path:
        return self.out / "measurements" / f"{key}.json"

    def _take(self, key: str, compute: Callable[[], object]) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return
        try:
            if not path.exists():
                self.say(f"measuring {key}")
                write_atomically(path, json.dumps(self._record_of(compute), indent=1).encode())
        finally:
            lock.release()

    def _record_of(self, compute: Callable[[], object]) -> dict[str, Any]:
        started, (commit, dirty) = time.monotonic(), self.revision
        with settings_log.collecting({}) as settings:
            record = {"result": compute(), "seconds": time.monotonic() - started, "settings": settings}
        today = datetime.now(UTC).date().isoformat()
        return record | Origin(commit=commit, dirty=dirty, date=today, hardware=hardware()).model_dump()

    def _stored(self, key: str) -> Any:
        try:
            record = json.loads(self._path(key).read_bytes())
            self._origins[key] = Origin.model_validate(record)
            settings_log.extend(self._settings, record.get("settings", {}))
            return record["result"]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{self._path(key)} is damaged. Delete it to measure it again.") from None

    def table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write `name`.json and `name`.md, and show the table."""
        table = self._tables[name] = Table(columns=list(header), rows=[list(row) for row in rows])
        machines = "; ".join(sorted({each.hardware for each in self._origins.values()})) or hardware()
        records = table.records()
        document = {"size": self.size, "seeds": list(self.seeds), "hardware": machines, "rows": records}
        (self.out / f"{name}.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
        lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in table.rows)]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        (self.out / f"{name}.md").write_text(text, encoding="utf-8")
        self.say(f"\n{name}\n{text}")

    def plot(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=110, bbox_inches="tight", metadata={"Software": None})


@contextmanager
def shared(build: Callable[[str, int, Path], Value]) -> Iterator[Callable[[str, int], Value]]:
    """`build(name, seed, scratch folder)`, done once for consecutive measurements that need the same."""
    with TemporaryDirectory() as scratch:
        yield lru_cache(maxsize=1)(lambda name, seed: build(name, seed, Path(scratch, f"{name}-{seed}")))


def hardware() -> str:
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{os.cpu_count()} {platform.machine()} cores{gpu}, torch {torch.__version__}"


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
