"""Backdoors that adapt, against every rule, beside one that does not and two controls."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwitness.reports.plots import AMBER, BLUE, GREEN, GREY, INK, RED
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.backdoor_runs import attacked_run, federation
from fedwitness_benchmarks.harness import Bench

ATTACKERS = [0, 1]  # of ten clients a round: as many as `trim` and `krum_malicious` allow for here
DEFENCES: dict[str, tasks.Table] = {
    "fedavg": {},
    "clip-and-noise": {"update_clip": 0.3, "noise": 0.001},  # about half of the default clip
    "rfa": {"rule": "rfa"},
    "median": {"rule": "median"},
    "trimmed-mean": {"rule": "trimmed-mean"},
    "krum": {"rule": "krum", "krum_malicious": len(ATTACKERS)},
    "topagg": {"rule": "topagg"},
}
# Attackers that poison nothing send honest updates, so the first two are runs without an attack.
ATTACKS: dict[str, tuple[tasks.Table, str, str]] = {
    "no-attack": ({"poison_ratio": 0}, GREY, "-"),
    "trigger-alone": ({"poison_ratio": 0, "trigger": "optimised"}, GREY, "--"),
    "fixed": ({}, INK, "-"),
    "clip": ({"stay_within": "clip"}, AMBER, "-"),
    "spread": ({"stay_within": "spread"}, BLUE, "-"),
    "optimised": ({"trigger": "optimised"}, RED, "-"),
    "optimised-spread": ({"trigger": "optimised", "stay_within": "spread"}, GREEN, "-"),
}
# Rounds of the attack, and rounds watched after it.
SCHEDULES = {"smoke": (1, 1), "standard": (40, 10), "full": (80, 20)}
# The sides of the images and of the optimised trigger. At 4, it has as many pixels as the bars.
SIDES = {"smoke": (12, 3), "standard": (14, 4), "full": (28, 5)}

Curves = dict[tuple[str, str], list[dict[str, Any]]]


def run(bench: Bench) -> None:
    cells = _cells(bench.size)
    results = bench.measure_all(
        {
            f"{defence}-{attack}-seed{seed}": partial(_measure, bench, defence, attack, seed)
            for seed in bench.seeds
            for defence, attack in cells
        }
    )
    curves = {(d, a): [results[f"{d}-{a}-seed{seed}"] for seed in bench.seeds] for d, a in cells}
    last = SCHEDULES[bench.size][0]
    bench.plot("backdoor-adaptive", _figure(curves, last))
    header = ["defence", "attack", "success when it stops", "lowest", "highest", "at the end"]
    header += ["accuracy when it stops", "attacks clipped"]
    bench.table(
        "backdoor-adaptive", header, ([*cell, *_row(trials, last)] for cell, trials in curves.items())
    )


def _cells(size: str) -> list[tuple[str, str]]:
    if size == "smoke":
        return [("fedavg", "trigger-alone"), ("krum", "spread")]
    for_all = ["spread", "optimised", "fixed", "optimised-spread"]
    cells = [(defence, attack) for attack in for_all for defence in DEFENCES]
    cells += [("fedavg", "trigger-alone"), ("fedavg", "no-attack"), ("fedavg", "clip"), ("topagg", "clip")]
    # TopAgg's ballots have no spread to stay within.
    return [(d, a) for d, a in cells if not (d == "topagg" and "spread" in a)]


def _measure(bench: Bench, defence: str, attack: str, seed: int) -> dict[str, Any]:
    last, after = SCHEDULES[bench.size]
    side, patch = SIDES[bench.size]
    common = {"clients": ATTACKERS, "shots": "multi", "last_round": last, "target": 0}
    if "trigger" in ATTACKS[attack][0]:
        common["trigger_size"] = patch
    table = {"rounds": last + after, "aggregation": DEFENCES[defence], "attack": common | ATTACKS[attack][0]}
    return attacked_run(seed, _task(bench, side), table)


def _task(bench: Bench, side: int) -> tasks.Table:
    if bench.size == "smoke":
        return federation(bench)
    data = {"size": side, "train_limit": 15_000, "test_limit": 1000}
    return tasks.merged(federation(bench), {"data": data, "training": {"lr": 0.05, "batch_size": 32}})


def _percent(trials: list[dict[str, Any]], figure: str) -> np.ndarray:
    return 100 * np.array([trial[figure] for trial in trials])


def _row(trials: list[dict[str, Any]], last: int) -> list[float]:
    success, accuracy = _percent(trials, "success"), _percent(trials, "accuracy")
    at_stop = success[:, last - 1]
    figures = (
        at_stop.mean(),
        at_stop.min(),
        at_stop.max(),
        success[:, -1].mean(),
        accuracy[:, last - 1].mean(),
    )
    return [*(round(float(each), 1) for each in figures), sum(trial["attacks_clipped"] for trial in trials)]


def _figure(curves: Curves, last: int) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    *panels, key = figure.subplots(2, 4, sharey=True).flat
    for axes, defence in zip(panels, DEFENCES, strict=True):
        for attack, (_, colour, style) in ATTACKS.items():
            if trials := curves.get((defence, attack)):
                success = _percent(trials, "success")
                axes.plot(1 + np.arange(success.shape[1]), success.mean(0), style, color=colour)
        axes.axvline(last, color=GREY, linestyle=":")
        axes.set(title=defence, ylim=(-2, 102))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for attack, (_, colour, style) in ATTACKS.items():
        if any(attack == drawn for _, drawn in curves):
            key.plot([], style, color=colour, label=attack)
    key.legend(frameon=False, loc="center")
    key.axis("off")
    figure.supxlabel("round")
    figure.supylabel("attack success (%)")
    return figure
