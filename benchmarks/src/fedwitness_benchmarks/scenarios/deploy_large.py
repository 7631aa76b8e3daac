"""A model of over 200 MB goes to sites and back. Each copy traces, and the server's memory is watched."""

import json
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from fedwitness.evidence import paths
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import SERVER, Failed, open_lab

WIDTHS = {"smoke": 512, "standard": 4096, "full": 8192}  # 4096 gives a model of 214 MB
# All run on one machine, where each site takes 3 GB at the standard size.
SITE_COUNTS = {"smoke": (2,), "standard": (2, 4, 6), "full": (2, 20)}
MODEL = """
from torch import nn


def make():
    hidden = [layer for _ in range(3) for layer in (nn.Linear({0}, {0}), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, {0}), nn.ReLU(), *hidden, nn.Linear({0}, 10))
"""
COLUMNS = {
    "megabytes": "model (MB)",
    "seconds": "seconds for the round",
    "marking": "of them marking",
    "server": "server's peak memory (MB)",
    "multiple": "times the model",
    "site": "a site's, with its SuperNode",
    "traced": "copies on sites' disks, all traced",
}


def run(bench: Bench) -> None:
    cases = {f"sites{n}-seed{seed}": (n, seed) for n in SITE_COUNTS[bench.size] for seed in bench.seeds}
    results = bench.measure_all(
        {k: partial(_round_trip, WIDTHS[bench.size], *case) for k, case in cases.items()}
    )
    rows = [[*case, *(results[key][column] for column in COLUMNS)] for key, case in cases.items()]
    bench.table("round-trip", ["sites", "seed", *COLUMNS.values()], rows)


def _round_trip(width: int, sites: int, seed: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        "rounds": 1,
        "seed": seed,
        "model": {"factory": "lab_model:make"},
        "training": {"steps": 2},
    }
    config["deployment"] = {"min_sites": sites}
    with open_lab(config, [f"site-{at}" for at in range(sites)], model_code=MODEL.format(width)) as lab:
        lab.start_all()
        peaks = Counter[str]()

        def all_ended() -> bool:
            running = {party: each.pid for party, each in lab.processes.items() if each.poll() != 0}
            for party, pid in running.items():
                peaks[party] = max(peaks[party], _megabytes_held(pid))
            return not running

        lab.wait_until(all_ended, "the run ended")
        if drops := lab.entries("drop"):
            raise Failed(f"A reply was dropped: {drops[0]['reason']}")
        round = json.loads((lab.run / paths.METRICS).read_bytes())
        megabytes, server = (lab.run / paths.GLOBAL).stat().st_size // 10**6, peaks.pop(SERVER)
        return lab.audit() | {
            "megabytes": megabytes,
            "seconds": round["seconds"],
            "marking": round["server"]["marking"],
            "server": server,
            "multiple": server / megabytes,
            "site": max(peaks.values()),
        }


def _megabytes_held(pid: int) -> int:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children())) // 10**6
    return 0
