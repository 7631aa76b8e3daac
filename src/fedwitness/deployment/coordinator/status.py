"""Where a run stands: its ledger, and what its server is doing now."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedwitness.defences.mean_scores import curves_of
from fedwitness.defences.notices import group_notices, run_notices
from fedwitness.deployment.coordinator.refusals import Doorkeeper, Refusals
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.activity import STALE_SECONDS, Activity
from fedwitness.evidence.entries import Drop, Program, Receipt, Revocation, Withheld
from fedwitness.evidence.evaluations import Evaluation, evaluations_of
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.evidence.groups import group_counts, run_folders
from fedwitness.evidence.locks import is_locked
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.evidence.spending import privacy_statement
from fedwitness.stored import StoredFile
from fedwitness.theorem.outlook import margins

LOOK_SECONDS, REFUSALS_SECONDS = 0.5, 2.0  # the second is also the most that a flood can make us write
MARGIN_ROUNDS = 20  # a site that has not trained for longer shows no margin, which keeps `status` quick


def publishing(folder: Path, activity: Callable[[], Activity]) -> AbstractContextManager[None]:
    """Keep the server's activity written to the run folder, for the length of the block."""

    def now(running: bool) -> Activity:
        return activity().model_copy(update={"running": running})

    return _keeping_written(folder / paths.ACTIVITY, now, LOOK_SECONDS, STALE_SECONDS / 4)


def publishing_refusals(doorkeeper: Doorkeeper) -> AbstractContextManager[None]:
    """Keep the gate's incidents written to the run folder, for the length of the block."""
    folder = doorkeeper.folder

    def now(_: bool) -> Refusals | None:
        # An own app makes its run after the port has opened, and needs an empty folder for that.
        has_run = (folder / paths.LEDGER).exists() or group_counts(folder)
        return record if has_run and (record := doorkeeper.record()).incidents else None

    return _keeping_written(folder / paths.REFUSALS, now, REFUSALS_SECONDS, math.inf)


@contextmanager
def _keeping_written(
    path: Path, content: Callable[[bool], StoredFile | None], pause: float, refresh: float
) -> Iterator[None]:
    """Write the content when it changes, or is `refresh` seconds old. It is told whether the block runs."""
    stop = threading.Event()

    def publish() -> None:
        last, written = None, 0.0
        while True:
            stopping = stop.is_set()
            with suppress(OSError, InputError):  # the round loop meets the same fault, and reports it
                now = content(not stopping)
                if now and (now != last or time.monotonic() - written > refresh):
                    now.write(path)
                    last, written = now, time.monotonic()
            if stopping:
                return
            stop.wait(pause)

    thread = threading.Thread(target=publish, name="status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status(folder: Path) -> dict[str, Any]:
    """Report on a run, or on all its groups."""
    runs = list(map(RunFolder.open, run_folders(folder)))
    report = _of_run(runs[0]) if len(runs) == 1 else _of_groups(runs)
    incidents = Refusals.of(folder).incidents
    report["warnings"] += map(str, incidents)
    return report | {"refusals": [each.model_dump() for each in incidents]}


def _of_groups(runs: list[RunFolder]) -> dict[str, Any]:
    """The keys of one run's report, for all the groups together, and each group's own under `groups`."""
    reports = list(map(_of_run, runs))
    return {
        "round": min(each["round"] for each in reports),
        "rounds": max(each["rounds"] for each in reports),
        "running": any(each["running"] for each in reports),
        "doing": None,
        "waiting_for": sorted(name for each in reports for name in each["waiting_for"]),
        "privacy": "\n".join(dict.fromkeys(each["privacy"] for each in reports)),
        "warnings": group_notices(runs, [each["warnings"] for each in reports]),
        "program": reports[0]["program"],
        "history": [],
        "sites": [site | {"group": at} for at, each in enumerate(reports) for site in each["sites"]],
        "groups": reports,
    }


def _of_run(run: RunFolder) -> dict[str, Any]:
    live, (evaluations, damage) = Activity.of(run), evaluations_of(run)
    programs, metrics = run.of_kind(Program).where(stage="train"), defaultdict[int, dict[str, float]](dict)
    for name, curve in curves_of(run, evaluations).items():
        for number, value in curve.items():
            metrics[number][name] = value
    rounds = [checkpoint for checkpoint in run.checkpoints if checkpoint.finishes_round]
    return {
        "round": run.latest.round,
        "rounds": live.rounds and max(live.rounds, run.latest.round),
        "running": live.running or is_locked(run.folder),
        "doing": live.doing if live.running else None,
        "waiting_for": live.waiting_for if live.running else [],
        "privacy": privacy_statement(run),
        "warnings": run_notices(run) + damage,
        "program": programs[-1].digests.model_dump() if programs else None,
        "history": [
            {
                "round": c.round,
                "accuracy": c.accuracy,
                "updates": len(c.contributions),
                "seconds": c.seconds,
                "update_clip": run.update_clip(c),
                "model_clip": c.model_clip,
                "noise": c.noise,
                "evaluation": {
                    name.removeprefix("sites/"): value
                    for name, value in metrics[c.round].items()
                    if name.startswith("sites/")
                },
                "metrics": metrics[c.round],
            }
            for c in rounds
        ],
        "sites": _sites(run, live, evaluations),
    }


def _sites(run: RunFolder, live: Activity, evaluations: dict[int, Evaluation]) -> list[dict[str, Any]]:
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
