"""Where a run stands: its ledger, and what its server is doing now."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from fedwitness.defences.mean_scores import mean_scores
from fedwitness.defences.notices import run_notices
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Drop, Receipt, Revocation, Withheld
from fedwitness.evidence.evaluations import Evaluation, evaluations_of
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.paths import ACTIVITY
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import is_locked
from fedwitness.evidence.spending import privacy_statement
from fedwitness.stored import StoredFile
from fedwitness.theorem.outlook import margins

LOOK_SECONDS, REWRITE_SECONDS, STALE_SECONDS = 0.5, 5.0, 20.0
MARGIN_ROUNDS = 20  # a site that has not trained for longer shows no margin, which keeps `status` quick


class Activity(StoredFile):
    """What the server last said that it was doing. It is no evidence."""

    rounds: int | None  # an app on Flower's classic API does not tell its strategy
    running: bool = True
    doing: str = ""
    waiting_for: list[str] = Field(default_factory=list)
    connected: list[str] = Field(default_factory=list)
    members: list[str] = Field(default_factory=list)
    revoked: list[str] = Field(default_factory=list)


@contextmanager
def publishing(folder: Path, activity: Callable[[], Activity]) -> Iterator[None]:
    """Keep the server's activity written to the run folder, for the length of the block."""
    stop = threading.Event()

    def publish() -> None:
        last, written = None, 0.0
        while True:
            stopping = stop.is_set()
            with suppress(OSError, InputError):  # the round loop meets the same fault, and reports it
                now = activity().model_copy(update={"running": not stopping})
                if now != last or time.monotonic() - written > REWRITE_SECONDS:
                    now.write(folder / ACTIVITY)
                    last, written = now, time.monotonic()
            if stopping:
                return
            stop.wait(LOOK_SECONDS)

    thread = threading.Thread(target=publish, name="status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status(folder: Path) -> dict[str, Any]:
    """Report on a run, or on all its groups."""
    reports = list(map(_of_run, run_folders(folder)))
    return reports[0] if len(reports) == 1 else _of_groups(reports)


def _of_groups(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """The keys of one run's report, for all the groups together, and each group's own under `groups`."""
    return {
        "round": min(each["round"] for each in reports),
        "rounds": max(each["rounds"] for each in reports),
        "running": any(each["running"] for each in reports),
        "doing": None,
        "waiting_for": sorted(name for each in reports for name in each["waiting_for"]),
        "privacy": "\n".join(dict.fromkeys(each["privacy"] for each in reports)),
        "warnings": [f"Group {at}. {text}" for at, each in enumerate(reports) for text in each["warnings"]],
        "history": [],
        "sites": [site | {"group": at} for at, each in enumerate(reports) for site in each["sites"]],
        "groups": reports,
    }


def _of_run(folder: Path) -> dict[str, Any]:
    run = Evidence.open(folder)
    live = Activity(rounds=None if run.wrapped else run.settings.rounds, running=False)
    with suppress(InputError):
        live = Activity.read(folder / ACTIVITY)
        live.running &= time.time() - (folder / ACTIVITY).stat().st_mtime < STALE_SECONDS
    evaluations, damage = evaluations_of(run)
    rounds = [checkpoint for checkpoint in run.checkpoints if checkpoint.finishes_round]
    return {
        "round": run.latest.round,
        "rounds": live.rounds and max(live.rounds, run.latest.round),
        "running": live.running or is_locked(folder),
        "doing": live.doing if live.running else None,
        "waiting_for": live.waiting_for if live.running else [],
        "privacy": privacy_statement(run),
        "warnings": run_notices(run) + damage,
        "history": [
            {
                "round": c.round,
                "accuracy": c.accuracy,
                "updates": len(c.contributions),
                "seconds": c.seconds,
                "update_clip": run.update_clip(c),
                "model_clip": c.model_clip,
                "noise": c.noise,
                "evaluation": mean_scores(run, evaluations[c.round]) if c.round in evaluations else {},
            }
            for c in rounds
        ],
        "sites": _sites(run, live, evaluations),
    }


def _sites(run: Evidence, live: Activity, evaluations: dict[int, Evaluation]) -> list[dict[str, Any]]:
    signed = {receipt.entry: receipt.client for receipt in run.of_kind(Receipt)}
    copies, receipts = Counter(copy.client for copy in run.copies), Counter(signed.values())
    withheld = Counter(entry.client for entry in run.of_kind(Withheld) if entry.entry not in signed)
    updates = Counter(each.client for checkpoint in run.checkpoints for each in checkpoint.contributions)
    drops = {drop.client: f"round {drop.round}: {drop.reason}" for drop in run.of_kind(Drop)}
    revoked = {*live.revoked, *(entry.client for entry in run.of_kind(Revocation))}
    final = {c.client for c in run.copies.where(model=run.latest.model, stage="release") if c.index in signed}
    margin: dict[str, float] = {}  # in each client's latest round
    for checkpoint in reversed(run.checkpoints[-MARGIN_ROUNDS:]):
        if any(part.client not in margin for part in checkpoint.contributions):
            margin = margins(run, checkpoint) | margin
    scores = {
        name: {"round": number, "metrics": own}
        for number, each in evaluations.items()
        for name, own in each.clients.items()
    }
    # Only a deployment's server says who is connected.
    absent = (
        "unknown"
        if (run.wrapped and not live.members) or (not live.running and is_locked(run.folder))
        else "offline"
    )
    sites = []
    for name in dict.fromkeys([*run.clients, *live.members, *live.revoked]):
        key = run.clients[name].public_key if name in run.clients else None
        connected = live.running and name in live.connected
        sites.append(
            {
                "name": name,
                "state": "revoked" if name in revoked else "connected" if connected else absent,
                "fingerprint": key and fingerprint(key),
                "updates": updates[name],
                "copies": copies[name],
                "receipts": receipts[name],
                "withheld": withheld[name],
                "final_model": name in final,
                "margin": round(margin[name], 2) if name in margin else None,
                "last_drop": drops.get(name),
                "evaluation": scores.get(name),
            }
        )
    return sites
