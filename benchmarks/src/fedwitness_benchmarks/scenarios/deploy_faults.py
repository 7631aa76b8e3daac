"""Faults that take real time: a site that freezes past the deadline, and one that dies and stays dead."""

import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import DATA, SERVER, SITES, Failed, Lab, open_lab

VICTIM = SITES[0]
# Quick rounds, and so many that the run lasts until the scenario ends it.
CONFIG = {"rounds": 10_000, "data": DATA | {"size": 12}, "training": {"steps": 20}}
COLUMNS = {
    "seconds": "seconds until it is dropped",
    "reason": "reason on record",
    "rounds": "rounds",
    "recorded": "copies recorded",
    "traced": "copies on sites' disks, all traced",
}


def run(bench: Bench) -> None:
    deadline = 10 if bench.size == "smoke" else 30
    faults = {
        f"frozen, deadline {deadline} s": partial(_suffer, _freeze, deadline),
        "killed, deadline 3600 s": partial(_suffer, _kill, 3600),
    }
    keys = {(fault, seed): f"{fault.partition(',')[0]}-{seed}" for fault in faults for seed in bench.seeds}
    results = bench.measure_all({key: partial(faults[fault], seed) for (fault, seed), key in keys.items()})
    rows = [[*case, *(results[key][column] for column in COLUMNS)] for case, key in keys.items()]
    bench.table("faults", ["a site is", "seed", *COLUMNS.values()], rows)


def _freeze(lab: Lab) -> Callable[[], None]:
    lab.processes[VICTIM].send_signal(signal.SIGSTOP)
    return partial(lab.processes[VICTIM].send_signal, signal.SIGCONT)


def _kill(lab: Lab) -> Callable[[], None]:
    lab.kill(VICTIM)
    return partial(lab.start, VICTIM)


def _suffer(fault: Callable[[Lab], Callable[[], None]], deadline: float, seed: int) -> dict[str, Any]:
    with open_lab(CONFIG | {"seed": seed, "deployment": {"round_timeout": deadline}}) as lab:
        lab.start_all()
        lab.wait_until(partial(_contributed_after, lab, 0), f"{VICTIM} took part")
        before, mend, began = len(lab.entries()), fault(lab), time.monotonic()

        def drops() -> list[dict[str, Any]]:
            return [e for e in lab.entries("drop") if e["index"] >= before and e["client"] == VICTIM]

        lab.wait_until(drops, f"{VICTIM} was dropped")
        seconds, drop = time.monotonic() - began, drops()[0]
        lab.wait_until(lambda: lab.finished_rounds >= drop["round"], "the round ended without it")
        if _contributed_after(lab, drop["round"] - 1):
            raise Failed(f"{VICTIM} was dropped, and still counted.")
        mend()
        lab.wait_until(partial(_contributed_after, lab, drop["round"]), f"{VICTIM} took part again")
        lab.kill(SERVER)
        lab.configure(rounds=lab.finished_rounds + 1)
        lab.start(SERVER)
        lab.wait_for_exit()
        return lab.audit() | {"seconds": seconds, "reason": drop["reason"]}


def _contributed_after(lab: Lab, round: int) -> bool:
    later = (entry for entry in lab.entries("checkpoint") if entry["round"] > round)
    return any(each["client"] == VICTIM for entry in later for each in entry["contributions"])
