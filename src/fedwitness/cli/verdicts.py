"""Verdicts, for the terminal and as JSON."""

import textwrap
from typing import Any

from fedwitness.reports.terminal import one_line, say, say_table
from fedwitness.verification.explanation import headline, reasons
from fedwitness.verification.verdict import Verdict

SHOWN_INNOCENTS = 5  # enough to show the gap below the accused


def show_verdict(verdict: Verdict) -> None:
    """Print a verdict, with its reasons and the clients' scores."""
    say(f"Suspect: {one_line(verdict.suspect.name)}")
    for paragraph in (headline(verdict), *reasons(verdict)):
        say(textwrap.fill(one_line(paragraph), 100, break_on_hyphens=False) + "\n")
    rows = [
        [c.name, f"{c.score:.1f}", f"{c.log10_p:.1f}", "-" if c.wsr is None else f"{c.wsr:.2f}", c.basis]
        for c in verdict.clients[: len(verdict.accused) + SHOWN_INNOCENTS]
    ]
    say_table(["client", "score", "log10 p", "WSR", "basis"], rows)
    for note in verdict.notes:
        say(f"Note: {one_line(note)}.")
    say()


def joint_document(verdicts: list[Verdict], unusable: list[dict[str, str]]) -> dict[str, Any]:
    """Give the JSON for several suspects: one suspect's keys for all together, and each under `suspects`."""
    clients = sorted((c for verdict in verdicts for c in verdict.clients), key=lambda c: -c.score)
    strongest: dict[str, dict[str, Any]] = {}
    for client in clients:
        strongest.setdefault(client.name, vars(client))
    accused = [name for name in strongest if any(name in verdict.accused for verdict in verdicts)]
    cleared = not unusable and all(verdict.verdict == "no-match" for verdict in verdicts)
    return {
        "verdict": "traced" if accused else "no-match" if cleared else "inconclusive",
        "accused": accused,
        "round": strongest[accused[0]]["round"] if accused else None,
        "clients": list(strongest.values()),
        "suspects": [verdict.to_json() for verdict in verdicts],
        "unusable": unusable,
    }
