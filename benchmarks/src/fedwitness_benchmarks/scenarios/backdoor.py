"""A centralised backdoor and DBA, single- and multi-shot, against each defence, in DBA's MNIST setting."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwitness.reports.plots import BLUE, GREY, RED
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.backdoor_runs import attacked_run, federation
from fedwitness_benchmarks.harness import Bench

_UNBOUNDED = tasks.PLAIN_FEDAVG["aggregation"]
# The clip of 0.3 is three times an honest update, which has a norm near 0.1 at full size.
DEFENCES = {
    "none": _UNBOUNDED,
    "defaults": {},
    "clip-and-noise": {"update_clip": 0.3, "noise": 0.001},
    "rfa": _UNBOUNDED | {"rule": "rfa"},
}
KINDS = {"centralised": BLUE, "dba": RED}
SHOTS = ("single", "multi")
# The round of the last single shot, the rounds watched after it, and the rounds of a multi-shot attack.
SCHEDULES = {"smoke": (1, 1, 1), "standard": (8, 40, 20), "full": (8, 100, 70)}


def run(bench: Bench) -> None:
    cells = [(shots, defence) for shots in SHOTS for defence in DEFENCES]
    if bench.size == "smoke":
        cells = [("single", "none"), ("multi", "rfa")]
    results = bench.measure_all(
        {
            f"{shots}-{defence}-{kind}-seed{seed}": partial(_measure, bench, shots, defence, kind, seed)
            for seed in bench.seeds
            for shots, defence in cells
            for kind in KINDS
        }
    )
    last_shot, rows = SCHEDULES[bench.size][0], []
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.subplots(len(SHOTS), len(DEFENCES), sharey=True)
    for shots, defence in cells:
        axes = grid[SHOTS.index(shots), list(DEFENCES).index(defence)]
        for kind, colour in KINDS.items():
            trials = [results[f"{shots}-{defence}-{kind}-seed{seed}"] for seed in bench.seeds]
            success, accuracy = (100 * np.array([t[key] for t in trials]) for key in ("success", "accuracy"))
            rounds = 1 + np.arange(success.shape[1])
            axes.plot(rounds, success.mean(0), color=colour, label=kind)
            axes.fill_between(rounds, success.min(0), success.max(0), color=colour, alpha=0.15, linewidth=0)
            at_shot = success[:, last_shot - 1].mean() if shots == "single" else None
            end = success[:, -1]
            figures = [at_shot, end.mean(), end.min(), end.max(), accuracy[:, -1].mean()]
            rows.append([shots, defence, kind, *(None if f is None else round(float(f), 1) for f in figures)])
        if shots == "single":
            axes.axvline(last_shot, color=GREY, linestyle=":")
        axes.set(title=f"{shots}-shot, {defence}", ylim=(-2, 102))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("round")
    figure.supylabel("attack success (%)")
    bench.plot("backdoor", figure)
    header = ["shots", "defence", "attack", "success at the last shot", "at the end", "lowest", "highest"]
    bench.table("backdoor", [*header, "accuracy at the end"], rows)


def _task(bench: Bench, shots: str, kind: str) -> tasks.Table:
    """As in DBA, one attacker with four bars poisons as many pixels as four with one bar each."""
    last_shot, after, multi = SCHEDULES[bench.size]
    attack: tasks.Table = {"kind": kind, "shots": shots, "target": 2, "epochs": 10, "lr": 0.05}
    if shots == "single":
        interval = last_shot // 4 if kind == "dba" else 0
        attack |= {"scale": 10, "interval": interval, "round": last_shot - 3 * interval}
    if bench.size == "smoke":
        attack["epochs"] = 1
    return {"rounds": last_shot + after if shots == "single" else multi, "attack": attack}


def _measure(bench: Bench, shots: str, defence: str, kind: str, seed: int) -> dict[str, Any]:
    bounds = {"aggregation": DEFENCES[defence]}
    return attacked_run(seed, federation(bench), _task(bench, shots, kind), bounds)
