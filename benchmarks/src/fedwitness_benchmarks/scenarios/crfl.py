"""CRFL's MNIST experiment, with the coupling bound on the same runs. Every run is really attacked."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedwitness.certify.certificate import Certificate
from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Sampling, Threat
from fedwitness.simulation.simulate import simulate
from fedwitness_benchmarks.certified_tasks import CRFL, Table, task
from fedwitness_benchmarks.harness import Bench

RFA = {"rule": "rfa"}
STANDARD_ROUNDS = 30  # of the paper's 100. The attack is in round 10, so the largest radii stay.
# Each panel's runs, by their label, as changes to the paper's base setting.
PANELS: dict[str, dict[str, Table]] = {
    "sigma": {f"{s}": {"aggregation": {"noise": s}} for s in (0.005, 0.01, 0.02, 0.04)},
    "poison ratio": {f"{r}": {"attack": {"poison_ratio": r}} for r in (0.05, 0.1, 0.2)},
    "scale": {f"{s}": {"attack": {"scale": s}} for s in (10, 50, 100)},
    "attackers": {f"{n}": {"attack": {"clients": list(range(n))}} for n in (1, 2, 3, 4)},
    "RFA attackers": {
        f"{n}": {"attack": {"clients": list(range(n))}, "aggregation": RFA} for n in (1, 2, 3, 4)
    },
}
BASE = {("sigma", "0.01"), ("poison ratio", "0.05"), ("scale", "10"), ("attackers", "1")}


def run(bench: Bench) -> None:
    variants = [
        (panel, label)
        for panel, runs in PANELS.items()
        for label in runs
        if bench.size != "smoke" or (panel, label) in BASE or label == "1"
    ]
    results = bench.measure_all(
        {
            _key(panel, label, seed): partial(_measure, bench, seed, PANELS[panel][label])
            for seed in bench.seeds
            for panel, label in variants
        }
    )
    header = ["run", "varied", "value", "seed", "certificate", "proved", "accuracy", "certified at 0.1"]
    bench.table(
        "crfl",
        [*header, "median radius", "largest radius"],
        [
            [
                _name(panel, label),
                panel,
                label,
                seed,
                name,
                *(found[k] for k in ("proved", "accuracy", "certified", "median", "largest")),
            ]
            for panel, label in variants
            for seed in bench.seeds
            for name, found in results[_key(panel, label, seed)].items()
        ],
    )
    bench.plot("crfl", _figure({v: results[_key(*v, bench.seeds[0])] for v in variants}))


def _name(panel: str, label: str) -> str:
    return "base" if (panel, label) in BASE else f"{panel}-{label}".replace(" ", "-")


def _key(panel: str, label: str, seed: int) -> str:
    return f"{_name(panel, label)}-seed{seed}"


def _measure(bench: Bench, seed: int, changes: Table) -> dict[str, Any]:
    if bench.size == "standard":
        changes = changes | {"rounds": STANDARD_ROUNDS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = simulate(task(bench, seed, CRFL, device="cpu", **changes), Path(scratch, "run"))
        paper, exact = (
            certify_run(folder, Threat(), Sampling(bound=bound), device="cpu")
            for bound in ("hoeffding", "clopper-pearson")
        )
    found = {"crfl": paper["crfl"], "crfl, Clopper-Pearson": exact["crfl"], "coupling": exact["coupling"]}
    return {name: _summary(each, exact.labels) for name, each in found.items() if each.levels}


def _summary(certificate: Certificate, labels: np.ndarray) -> dict[str, Any]:
    correct, level = certificate.correct(labels), certificate.levels[0]
    curve = level.curve(correct)
    return {
        "proved": certificate.proved,
        "accuracy": float(correct.mean()),
        "certified": certificate.certified_accuracy(labels),
        "median": level.median(correct),
        "largest": max((size for size, share in curve if share), default=None),
        "curve": curve,
    }


def _figure(results: dict[tuple[str, str], dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    *panels, beside = figure.subplots(2, 3, sharey=True).flat
    curves = [
        (axes, f"{name.removeprefix('RFA ')} {label}", found["crfl"])
        for axes, name in zip(panels, PANELS, strict=True)
        for (panel, label), found in results.items()
        if panel == name
    ]
    curves += [(beside, name, found) for name, found in results["attackers", "1"].items()]
    for axes, label, found in curves:
        sizes, shares = zip(*found["curve"], strict=True)
        axes.step([*sizes, sizes[-1]], [*shares, 0], label=label + " (proved)" * found["proved"])
    for axes, name in zip([*panels, beside], [*PANELS, ""], strict=True):
        title = (
            f"{'RFA' if 'RFA' in name else 'FedAvg'}: CRFL's radius, not proved" if name else "The base run"
        )
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="radius", ylim=(0, 1), xlim=(0, None))
        axes.legend(fontsize=8, frameon=False)
    figure.supylabel("certified accuracy", fontsize=10)
    return figure
