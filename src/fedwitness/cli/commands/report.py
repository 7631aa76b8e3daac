from pathlib import Path
from typing import Annotated

import typer

from fedwitness.reports.terminal import progress, say, say_json, say_table


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path(
        "fedwitness-report.html"
    ),
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print runs as JSON, each with run, rounds, accuracy, seconds, dropped, metrics, server "
            "and clients. A party has its rounds and its totals.",
        ),
    ] = False,
) -> None:
    """Show metrics, and each party's time and traffic, on one page. Several runs are compared."""
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.run_folder import RunFolder
    from fedwitness.reports.run_page import write_run_report
    from fedwitness.reports.run_summary import RunSummary, summarise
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
        rows = [
            [
                each.name,
                str(len(each.rounds)),
                percent(each.accuracy),
                duration(each.seconds),
                duration(each.server["marking"]),
                size(int(each.server["bytes_sent"] + each.server["bytes_received"])),
            ]
            for each in summaries
        ]
        say_table(["run", "rounds", "accuracy", "time", "marking", "moved"], rows)
        last = [
            [each.name, name, str(max(curve)), f"{curve[max(curve)]:.4g}"]
            for each in summaries
            for name, curve in each.curves.items()
            if name != "central/accuracy" or each.accuracy is None
        ]
        if last:
            say()
            say_table(["run", "metric", "round", "value"], last)
    progress(f"The page is {out}.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(report)
