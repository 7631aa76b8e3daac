"""SIGKILL for the server at random moments, and now and then for a site. The run must come out whole."""

import random
import time
from functools import partial
from typing import Any

from fedwitness.evidence import paths
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import DATA, OWN_APP, SERVER, Failed, Lab, open_lab

KILLS = {"smoke": 2, "standard": 24, "full": 100}  # as many as each size has time for
COLUMNS = {
    "kills": "server kills",
    "site_kills": "site kills",
    "torn": "torn lines",
    "rounds": "rounds",
    "recorded": "copies recorded",
    "receipts": "receipts",
    "traced": "copies on sites' disks, all traced",
}
# Quick rounds, and so many that the run lasts until the scenario ends it.
LOOPS: dict[str, dict[str, Any]] = {
    "built-in": {"rounds": 10_000, "data": DATA | {"size": 12}, "training": {"steps": 20}},
    "own-app": {"rounds": 10_000, **OWN_APP},
}


def run(bench: Bench) -> None:
    cases = {f"{loop}-seed{seed}": (loop, seed) for loop in LOOPS for seed in bench.seeds}
    results = bench.measure_all(
        {key: partial(_soak, loop, KILLS[bench.size], seed) for key, (loop, seed) in cases.items()}
    )
    rows = [[*case, *(results[key][column] for column in COLUMNS)] for key, case in cases.items()]
    bench.table("soak", ["loop", "seed", *COLUMNS.values()], rows)


def _soak(loop: str, kills: int, seed: int) -> dict[str, int]:
    dice, counts = random.Random(seed), {"kills": kills, "site_kills": 0, "torn": 0}
    with open_lab(LOOPS[loop] | {"seed": seed}) as lab:
        lab.start_all()
        started, start_up, kept = time.monotonic(), 0.0, list[dict[str, Any]]()
        for kill in range(1, kills + 1):
            if start_up and dice.random() < 0.15:
                time.sleep(dice.uniform(0, start_up))  # while it opens and mends the folder
            else:
                lab.wait_until(lambda: "Listening" in lab.log(SERVER), "the server listened")
                start_up = start_up or time.monotonic() - started
                _wait_for_lines(lab, 1)
                _wait_for_lines(lab, dice.randrange(14))
                time.sleep(dice.uniform(0, 0.2))
            lab.kill(SERVER)
            kept = _extension_of(kept, lab)
            if kill % 5 == 2:
                counts["site_kills"] += 1
                lab.kill(site := dice.choice(lab.sites))
                lab.start(site)
            if kill % 4 == 1:
                counts["torn"] += 1
                _tear(lab, dice)
            if kill == kills:
                lab.configure(rounds=lab.finished_rounds + 2)
            lab.start(SERVER)
        lab.wait_for_exit()
        _extension_of(kept, lab)
        if failures := [drop for drop in lab.entries("drop") if "at the site" in drop["reason"]]:
            raise Failed(f"A site's own code failed: {failures[0]}")
        return counts | lab.audit()


def _extension_of(earlier: list[dict[str, Any]], lab: Lab) -> list[dict[str, Any]]:
    entries = lab.entries()
    if entries[: len(earlier)] != earlier:
        raise Failed("A restart lost or changed a line of the ledger.")
    return entries


def _wait_for_lines(lab: Lab, more: int) -> None:
    count = len(lab.entries()) + more
    lab.wait_until(lambda: len(lab.entries()) >= count, "the ledger grew")


def _tear(lab: Lab, dice: random.Random) -> None:
    """What a power cut in the middle of a write leaves. A kill almost never does."""
    ledger = lab.run / paths.LEDGER
    line = ledger.read_bytes().splitlines()[-1]
    with ledger.open("ab") as file:
        file.write(line[: dice.randrange(1, len(line) + 1) - 1])
