"""A model of over 200 MB goes to two sites and back, and each site's copy traces."""

import json
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from fedwitness.evidence import paths
from fedwitness.research.bench.harness import Bench
from fedwitness.research.bench.lab import SERVER, SITES, Failed, open_lab

WIDTHS = {"smoke": 512, "standard": 4096, "full": 8192}  # 4096 gives a model of 214 MB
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
    "site": "a site's, with its SuperNode",
    "traced": "copies on sites' disks, all traced",
}


def run(bench: Bench) -> None:
    results = bench.measure_all(
        {f"trip-{s}": partial(_round_trip, WIDTHS[bench.size], s) for s in bench.seeds}
    )
    rows = [[seed, *(results[f"trip-{seed}"][key] for key in COLUMNS)] for seed in bench.seeds]
    bench.table("round-trip", ["seed", *COLUMNS.values()], rows)


def _round_trip(width: int, seed: int) -> dict[str, Any]:
    config = {"rounds": 1, "seed": seed, "model": {"factory": "lab_model:make"}, "training": {"steps": 2}}
    with open_lab(config, SITES[:2], model_code=MODEL.format(width)) as lab:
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
        return lab.audit() | {
            "megabytes": (lab.run / paths.GLOBAL).stat().st_size // 10**6,
            "seconds": round["seconds"],
            "marking": round["server"]["marking"],
            "server": peaks.pop(SERVER),
            "site": max(peaks.values()),
        }


def _megabytes_held(pid: int) -> int:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children())) // 10**6
    return 0
