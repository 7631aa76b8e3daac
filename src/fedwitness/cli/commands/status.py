import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.reports.terminal import one_line, say, say_json, say_table

ROUNDS_SHOWN = 10  # keeps the table on one screen; --json has all
METRICS_WIDTH = 60  # beside a site's name and the round, that fits 80 columns
WATCH_SECONDS, WATCH_IDLENESS = 1.0, 4  # a long ledger is read less often, so that watching slows no server
COUNTS = ["updates", "copies", "receipts", "withheld"]


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or in use.")],
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print as JSON: round, rounds, running, doing, waiting_for, privacy, warnings, refusals, "
            "program, history (with each round's bounds and metrics) and sites (with each one's margin and "
            "latest evaluation). For groups, round is the least, each site has its group, and history "
            "and doing are in groups, a list of such reports.",
        ),
    ] = False,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", help="Show it again whenever it changes, until no server runs. JSON then takes a line."
        ),
    ] = False,
) -> None:
    """Show a run's rounds, sites and metrics, and whom its server is waiting for."""
    from fedwitness.deployment.coordinator.status import status

    last = None
    while True:
        started, report = time.monotonic(), status(run)
        if report != last and as_json:
            say_json(report, indent=None if watch else 2)
        elif report != last:
            if watch:
                typer.clear()  # a terminal only
                say(("\n" if last else "") + datetime.now(UTC).isoformat(timespec="seconds"))
            _show(report)
        if not (watch and report["running"]):
            return
        last = report
        time.sleep(max(WATCH_SECONDS, WATCH_IDLENESS * (time.monotonic() - started)))


def _show(report: dict[str, Any]) -> None:
    groups = report.get("groups", [])
    planned = f" of {report['rounds']}" if report["rounds"] else ""
    say(f"{report['round']}{planned} rounds are finished{' in every group' * bool(groups)}.")
    doing = f" ({_doing(report)})" if report["doing"] else ""
    say(f"The server is running{doing}." if report["running"] else "No server is running.")
    say(report["privacy"])
    if report["history"]:
        say()
        header = ["round", "accuracy", "updates", "seconds", "update clip"]
        rows = [header, *map(_round, report["history"][-ROUNDS_SHOWN:])]
        if all(each["accuracy"] is None for each in report["history"]):  # the app has metrics of its own
            rows = [[row[0], *row[2:]] for row in rows]
        say_table(rows[0], rows[1:])
    if groups:
        say()
        say_table(["group", "round", "accuracy", "state"], [_group(*each) for each in enumerate(groups)])
    if report["sites"]:
        say()
        header = ["site", *["group"] * bool(groups), "state", *COUNTS, "final model", "margin", "last drop"]
        say_table(header, list(map(_site, report["sites"])))
    if any(site["margin"] is not None for site in report["sites"]):
        say("A margin is what a site's last trained model would score, over what it takes to name the site.")
    for number, each in enumerate(groups or [report]):
        _say_metrics(each, f" of group {number}" * bool(groups))
    for warning in report["warnings"]:
        say(f"\nWarning. {one_line(warning)}")


def _say_metrics(report: dict[str, Any], whose: str) -> None:
    own, of_sites = [], []
    for each in report["history"]:
        # The ledger's accuracy and the sites' means each have another table.
        shown = {"central/accuracy"} if each["accuracy"] is not None else set()
        scores = {n: v for n, v in each["metrics"].items() if n not in shown and not n.startswith("sites/")}
        own += [([str(each["round"])], scores)] * bool(scores)
        of_sites += [(["all", str(each["round"])], each["evaluation"])] * bool(each["evaluation"])
    _say_scores(f"The app's own metrics{whose}:", ["round"], own[-ROUNDS_SHOWN:])
    of_sites = of_sites[-ROUNDS_SHOWN:]
    names = {name for _, scores in of_sites for name in scores}
    for site in report["sites"]:
        if latest := site["evaluation"]:
            scores = {name: value for name, value in latest["metrics"].items() if name in names}
            of_sites.append(([site["name"], str(latest["round"])], scores))
    _say_scores(
        f"What the sites{whose} report of their copies, on their own data:", ["site", "round"], of_sites
    )


def _say_scores(title: str, header: list[str], rows: list[tuple[list[str], dict[str, float]]]) -> None:
    """Print a column for each metric, in as many tables as it takes to show the names whole."""
    tables: list[list[str]] = []
    for name in dict.fromkeys(name for _, scores in rows for name in scores):
        if not tables or sum(max(len(each), 8) + 2 for each in (*tables[-1], name)) > METRICS_WIDTH:
            tables.append([])
        tables[-1].append(name)
    for names in tables:
        say(f"\n{title}" if names is tables[0] else "")
        say_table(
            [*header, *names], [[*first, *(_number(s.get(name), 4) for name in names)] for first, s in rows]
        )


def _group(number: int, report: dict[str, Any]) -> list[str]:
    accuracy = _round(report["history"][-1])[1] if report["history"] else "-"
    idle = "finished" if report["round"] == report["rounds"] else "stopped"
    state = _doing(report) or ("running" if report["running"] else idle)
    return [str(number), str(report["round"]), accuracy, state]


def _doing(report: dict[str, Any]) -> str:
    waiting = f"; waiting for {', '.join(report['waiting_for'])}" if report["waiting_for"] else ""
    return f"{report['doing']}{waiting}" if report["doing"] else ""


def _round(round: dict[str, Any]) -> list[str]:
    accuracy = "-" if round["accuracy"] is None else f"{round['accuracy']:.1%}"
    clip = _number(round["update_clip"])
    return [str(round["round"]), accuracy, str(round["updates"]), f"{round['seconds']:.1f}", clip]


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _site(site: dict[str, Any]) -> list[str]:
    counts = [str(site[name]) for name in COUNTS]
    return [
        site["name"],
        *([str(site["group"])] if "group" in site else []),
        site["state"],
        *counts,
        "signed" if site["final_model"] else "-",
        _number(site["margin"]),
        site["last_drop"] or "-",
    ]


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(status)
