from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError
from fedwitness.reports.terminal import progress, say, say_json, say_table


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders, finished or not, or one sweep's folder."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path(
        "fedwitness-report.html"
    ),
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print runs as JSON, each with run, rounds, accuracy, attack_success, seconds, dropped, "
            "metrics, server and clients. A party has its rounds and its totals. A sweep has rows instead.",
        ),
    ] = False,
) -> None:
    """Show metrics, and each party's time and traffic, on one page. Several runs are compared."""
    from fedwitness.evidence.sweeps import is_sweep

    if not any(map(is_sweep, runs)):
        _report_runs(runs, out, as_json)
    elif len(runs) == 1:
        _report_sweep(runs[0], out, as_json)
    else:
        raise InputError("A sweep has a report of its own. Give it alone, or name run folders inside it.")
    progress(f"The page is {out}.")


def _report_sweep(folder: Path, out: Path, as_json: bool) -> None:
    from fedwitness.reports.sweep_page import write_sweep_report
    from fedwitness.reports.sweep_summary import summarise_sweep

    sweep = summarise_sweep(folder)
    write_sweep_report(out, sweep)
    say_json(sweep.as_json()) if as_json else say_table(*sweep.table())


def _report_runs(runs: list[Path], out: Path, as_json: bool) -> None:
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.run_folder import RunFolder
    from fedwitness.reports.run_page import write_run_report
    from fedwitness.reports.run_summary import ACCURACY, ATTACK_SUCCESS, RunSummary, summarise
    from fedwitness.reports.units import duration, percent, size

    summaries: list[RunSummary] = []
    for groups in map(run_folders, runs):
        idle = [each for each in groups if not RunFolder.open(each).latest.round]
        if len(idle) < len(groups):  # one site can hold its group back for good
            for each in idle:
                progress(f"{each} has not finished a round yet, and is left out.")
                groups.remove(each)
        summaries += map(summarise, groups)
    write_run_report(out, summaries)
    if as_json:
        say_json({"runs": [summary.as_json() for summary in summaries]})
    else:
        attacked = any(each.attack_success is not None for each in summaries)
        rows = [
            [
                each.name,
                str(len(each.rounds)),
                percent(each.accuracy),
                *[percent(each.attack_success)] * attacked,
                duration(each.seconds),
                duration(each.server["marking"]),
                size(int(each.server["bytes_sent"] + each.server["bytes_received"])),
            ]
            for each in summaries
        ]
        say_table(
            ["run", "rounds", "accuracy", *["attack success"] * attacked, "time", "marking", "moved"], rows
        )
        last = [
            [each.name, name, str(max(curve)), f"{curve[max(curve)]:.4g}"]
            for each in summaries
            for name, curve in each.curves.items()
            if name not in (ACCURACY, ATTACK_SUCCESS) or each.accuracy is None
        ]
        if last:
            say()
            say_table(["run", "metric", "round", "value"], last)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(report)
