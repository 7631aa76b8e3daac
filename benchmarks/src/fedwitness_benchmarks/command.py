"""The commands `fedwitness bench` and `fedwitness figures`."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError
from fedwitness.reports.terminal import say, say_table
from fedwitness_benchmarks.scenarios import NAMES, module_of


class Size(StrEnum):
    smoke = "smoke"
    standard = "standard"
    full = "full"


def bench(
    names: Annotated[list[str], typer.Argument(metavar="SCENARIO...", help=", ".join(NAMES))],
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
    record: Annotated[bool, typer.Option("--record", help="Put the result in benchmarks/results.")] = False,
    commit: Annotated[
        str | None, typer.Option(metavar="HASH", help="The running code's commit, where git cannot tell.")
    ] = None,
) -> None:
    """Run benchmark scenarios, and write JSON, tables and plots.

    Start the same command several times, and the processes share the work.
    """
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"No scenario is named {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    if record and size == Size.smoke:
        raise InputError("The smoke size gives no result to record. Leave out --record or --size.")
    from fedwitness_benchmarks.checkout import running_revision
    from fedwitness_benchmarks.results import recorded, recorded_file

    kept = {name: recorded_file(name) for name in names if record}
    # Taken once, before the code is loaded: the checkout may move on during a long run.
    revision = running_revision(commit)
    from fedwitness_benchmarks.harness import Bench, Unfinished

    seeds = list(dict.fromkeys(seed or [0]))
    for name in names:
        folder = out.resolve() / name / size.value
        folder.mkdir(parents=True, exist_ok=True)
        harness = Bench(folder, data and data.resolve(), size.value, seeds, say, only or (), revision)
        try:
            result = harness.run(name, importlib.import_module(module_of(name)).run)
        except Unfinished as unfinished:
            say(f"{name} has its tables once these are measured too: {', '.join(unfinished.args[0])}")
            continue
        if size != Size.smoke:
            result.write(folder / "result.json")
        say(f"Results are in {folder}")
        if harness.waiting:
            say(f"{name} has its other tables once these are measured too: {', '.join(harness.waiting)}")
        if record:
            older = recorded(name) if harness.waiting else None
            (result.completed_by(older) if older else result).write(kept[name])
            say(f"Recorded in {kept[name]}. To update the docs, run: fedwitness figures write")


def stale() -> None:
    """List the scenarios whose result is missing, or older than the code that it measures."""
    from fedwitness_benchmarks.results import recorded
    from fedwitness_benchmarks.staleness import reason_to_rerun

    rows = [[name, reason] for name in NAMES if (reason := reason_to_rerun(recorded(name)))]
    if rows:
        say_table(["scenario", "why"], rows)
    say(f"{len(rows)} of {len(NAMES)} scenarios need measuring.")


def write(
    check: Annotated[bool, typer.Option("--check", help="Change nothing; fail if a table differs.")] = False,
) -> None:
    """Generate the tables of the README and the docs from the recorded results."""
    from fedwitness_benchmarks.pages import outdated_pages

    outdated = outdated_pages()
    if check and outdated:
        pages = ", ".join(map(str, outdated))
        raise InputError(f"Tables differ from the results in {pages}. Run: fedwitness figures write")
    for page, text in outdated.items():
        page.write_text(text, encoding="utf-8")
        say(f"Updated {page}")
    say("The tables match the results.")


def register(app: typer.Typer) -> None:
    app.command()(bench)
    figures = typer.Typer(help="Keep a checkout's published figures up to date.", no_args_is_help=True)
    figures.command()(stale)
    figures.command()(write)
    app.add_typer(figures, name="figures")
