"""What the default bounds, and each robust rule, cost in accuracy when every client is honest."""

import tempfile
from functools import partial
from statistics import fmean
from typing import Any

from fedwitness.evidence.reading import Evidence
from fedwitness.simulation.simulate import simulate
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench

DATA = {
    "preresnet-50": "cifar10",
    "preresnet-18": "cifar10",
    "digits-cnn": "fashion-mnist",
    "small-cnn": "fashion-mnist",
    "softmax": "fashion-mnist",
}
ROBUST_RULES = ("rfa", "median", "trimmed-mean", "krum")
LAST_ROUNDS = 3  # accuracy is their mean, which is steadier than one round's


def run(bench: Bench) -> None:
    models = {"smoke": ["small-cnn"], "standard": ["small-cnn", "softmax"], "full": list(DATA)}[bench.size]
    cases = [(model, rule) for model in models for rule in ("unbounded", "fedavg")]
    cases += [("small-cnn", rule) for rule in ROBUST_RULES]
    results = bench.measure_all(
        {
            f"{model}-{rule}-seed{seed}": partial(_measure, bench, model, rule, seed)
            for seed in bench.seeds
            for model, rule in cases
        }
    )

    def mean(model: str, rule: str, figure: str) -> float:
        return 100 * fmean(results[f"{model}-{rule}-seed{seed}"][figure] for seed in bench.seeds)

    bench.table(
        "aggregation",
        ["model", "rule", "plain FedAvg", "with default bounds", "updates clipped (%)"],
        [
            [model, rule, *(round(mean(model, r, figure), 1) for r, figure in _columns(rule))]
            for model, rule in cases
            if rule != "unbounded"
        ],
    )


def _columns(rule: str) -> list[tuple[str, str]]:
    return [("unbounded", "accuracy"), (rule, "accuracy"), (rule, "clipped")]


def _measure(bench: Bench, model: str, rule: str, seed: int) -> dict[str, Any]:
    task = tasks.fashion(bench)
    if bench.size != "smoke":
        limit = None if bench.size == "full" else 8000
        data = {"path": bench.data(DATA[model]), "train_limit": limit, "test_limit": 2000}
        task = tasks.merged(task, {"rounds": 12, "data": data, "clients": {"count": 10}})
    method = tasks.PLAIN_FEDAVG if rule == "unbounded" else {"aggregation": {"rule": rule}}
    settings = tasks.settings_of(seed, task, tasks.UNMARKED, method, {"model": {"name": model}})
    with tempfile.TemporaryDirectory() as folder:
        evidence = Evidence.open(simulate(settings, folder))
        rounds = list(evidence.checkpoints)[1:]
    norms = [(part.norm or 0.0, each.update_clip) for each in rounds for part in each.contributions]
    return {
        "accuracy": fmean(each.accuracy or 0.0 for each in rounds[-LAST_ROUNDS:]),
        "clipped": fmean(bound is not None and length > bound for length, bound in norms),
    }
