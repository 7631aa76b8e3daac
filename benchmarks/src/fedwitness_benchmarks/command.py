"""The `fedwitness bench` command."""

import importlib
import pkgutil
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError
from fedwitness.reports.terminal import say
from fedwitness_benchmarks import scenarios

SCENARIOS = [module.name.replace("_", "-") for module in pkgutil.iter_modules(scenarios.__path__)]


class Size(StrEnum):
    smoke = "smoke"
    standard = "standard"
    full = "full"


def bench(
    names: Annotated[list[str], typer.Argument(metavar="SCENARIO...", help=", ".join(SCENARIOS))],
    data: Annotated[Path | None, typer.Option(help="Folder of data sets, as NAME.npz or NAME/.")] = None,
    out: Annotated[Path, typer.Option(help="Results go here; a second call resumes.")] = Path(
        "fedwitness-bench"
    ),
    size: Annotated[Size, typer.Option(help="smoke: seconds. full: the papers' sizes.")] = Size.standard,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for several. Default: 0.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Take only the measurements with such a key, as in 'digits-*'."),
    ] = None,
) -> None:
    """Run benchmark scenarios, and write JSON, tables and plots.

    Start the same command several times, and the processes share the work.
    """
    if unknown := [name for name in names if name not in SCENARIOS]:
        raise InputError(f"No scenario is named {', '.join(unknown)}. Choose from: {', '.join(SCENARIOS)}.")
    from fedwitness_benchmarks.harness import Bench, Unfinished

    for name in names:
        folder = out.resolve() / name / size.value
        folder.mkdir(parents=True, exist_ok=True)
        scenario = importlib.import_module(f"{scenarios.__name__}.{name.replace('-', '_')}")
        seeds = list(dict.fromkeys(seed or [0]))
        try:
            scenario.run(Bench(folder, data and data.resolve(), size.value, seeds, say, only or ()))
        except Unfinished as unfinished:
            say(f"{name} has its tables once these are measured too: {', '.join(unfinished.args[0])}")
        else:
            say(f"Results are in {folder}")


def register(app: typer.Typer) -> None:
    app.command()(bench)
