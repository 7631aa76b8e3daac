from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.reports.terminal import say, say_json, say_table

ROUNDS_SHOWN = 10  # keeps the table on one screen; --json has all
COUNTS = ["updates", "copies", "receipts", "withheld"]


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, finished or in use.")],
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print as JSON: round, rounds, running, doing, waiting_for, privacy, warnings, history "
            "(with each round's bounds and mean evaluation) and sites (with each one's margin and "
            "latest evaluation). For groups, round is the least, each site has its group, and history "
            "and doing are in groups, a list of such reports.",
        ),
    ] = False,
) -> None:
    """Show a run's rounds, sites and accuracy, and whom its server is waiting for."""
    from fedwitness.deployment.coordinator.status import status

    report = status(run)
    if as_json:
        return say_json(report)
    groups = report.get("groups", [])
    planned = f" of {report['rounds']}" if report["rounds"] else ""
    say(f"{report['round']}{planned} rounds are finished{' in every group' * bool(groups)}.")
    doing = f" ({_doing(report)})" if report["doing"] else ""
    say(f"The server is running{doing}." if report["running"] else "No server is running.")
    say(report["privacy"])
    if report["history"]:
        say()
        header = ["round", "accuracy", "updates", "seconds", "update clip"]
        say_table(header, list(map(_round, report["history"][-ROUNDS_SHOWN:])))
    if groups:
        say()
        say_table(["group", "round", "accuracy", "state"], [_group(*each) for each in enumerate(groups)])
    if report["sites"]:
        say()
        header = ["site", *["group"] * bool(groups), "state", *COUNTS, "final model", "margin", "last drop"]
        say_table(header, list(map(_site, report["sites"])))
    if any(site["margin"] is not None for site in report["sites"]):
        say("A margin is what a site's last trained model would score, over what it takes to name the site.")
    for each in groups or [report]:
        _say_evaluations(each)
    for warning in report["warnings"]:
        say(f"\nWarning. {warning}")


def _say_evaluations(report: dict[str, Any]) -> None:
    rounds = [each for each in report["history"] if each["evaluation"]][-ROUNDS_SHOWN:]
    if not rounds:
        return
    names = list(rounds[-1]["evaluation"])
    rows = [("all", each["round"], each["evaluation"]) for each in rounds]
    rows += [(s["name"], own["round"], own["metrics"]) for s in report["sites"] if (own := s["evaluation"])]
    say("\nWhat the sites report of their copies, on their own data:")
    lines = [
        [site, str(number), *(_number(scores.get(name)) for name in names)] for site, number, scores in rows
    ]
    say_table(["site", "round", *names], lines)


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


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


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
