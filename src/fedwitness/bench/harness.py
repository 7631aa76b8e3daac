"""What a scenario is given: its folders, resumable measurements, tables and plots."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from matplotlib.figure import Figure

from fedwitness.errors import InputError
from fedwitness.files import write_atomically

Result = TypeVar("Result")


@dataclass(frozen=True)
class Bench:
    out: Path
    data_folder: Path | None
    size: str  # "smoke" for tests, "standard" for the docs' figures, "full" for the papers' own sizes
    seeds: Sequence[int]
    say: Callable[[str], None]

    def data(self, name: str) -> Path:
        """`name`.npz, or the folder `name`, in the data folder."""
        if self.data_folder is None:
            raise InputError(f"This scenario needs --data, a folder that holds {name}.npz or {name}/.")
        for path in (self.data_folder / f"{name}.npz", self.data_folder / name):
            if path.exists():
                return path
        raise InputError(f"{self.data_folder} holds neither {name}.npz nor {name}/.")

    def measure(self, key: str, compute: Callable[[], Result]) -> Result:
        """`compute()`, which returns JSON values, unless an earlier call already stored it under `key`."""
        path = self.out / "measurements" / f"{key}.json"
        if not path.exists():
            self.say(f"measuring {key}")
            started = time.monotonic()
            record = {"result": compute(), "seconds": time.monotonic() - started, "hardware": hardware()}
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(record, indent=1).encode())
        result: Result = json.loads(path.read_bytes())["result"]
        return result

    def table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write `name`.json and `name`.md, and show the table."""
        rows = list(rows)
        records = [dict(zip(header, row, strict=True)) for row in rows]
        document = {"size": self.size, "seeds": list(self.seeds), "hardware": hardware(), "rows": records}
        (self.out / f"{name}.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
        lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        (self.out / f"{name}.md").write_text(text, encoding="utf-8")
        self.say(f"\n{name}\n{text}")

    def plot(self, name: str, figure: Figure) -> None:
        figure.savefig(self.out / f"{name}.png", dpi=110, bbox_inches="tight", metadata={"Software": None})


def hardware() -> str:
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{os.cpu_count()} {platform.machine()} cores{gpu}, torch {torch.__version__}"


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
