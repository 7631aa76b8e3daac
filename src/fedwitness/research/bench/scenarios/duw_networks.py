"""The DUW paper's own networks, with BatchNorm and pooled features, in federations that a CPU can train."""

from fedwitness.research.bench import tasks
from fedwitness.research.bench.comparison import COLUMNS, measured, survey_all
from fedwitness.research.bench.harness import Bench

LEAKERS = 6  # every client: a CPU trains only a few of these networks
_BRIEF: tasks.Table = {
    "rounds": 5,
    "data": {"test_limit": 500},
    "clients": {"count": LEAKERS, "per_round": None},
    "training": {"epochs": 1, "lr": 0.01, "momentum": 0.9, "batch_size": 32},
    "watermark": {"triggers": 50},
}


def _networks(bench: Bench) -> dict[str, tasks.Table]:
    if bench.size == "smoke":
        return {"small-cnn": tasks.digits(bench)}
    return {
        "preresnet-18": tasks.merged(
            tasks.cifar10(bench), _BRIEF, {"data": {"partition": "iid", "train_limit": 3000}}
        ),
        "digits-cnn": tasks.merged(tasks.digits(bench), _BRIEF, {"data": {"train_limit": 1000, "size": 28}}),
    }


def run(bench: Bench) -> None:
    networks, runs = _networks(bench), {}
    for name, task in networks.items():
        task = tasks.merged(task, {"model": {"name": name}})
        runs[f"{name}-paper"] = tasks.merged(task, tasks.paper_method(bench, task["rounds"]))
        runs[f"{name}-default"] = task
        runs[f"{name}-plain"] = tasks.merged(task, tasks.PLAIN_FEDAVG)
    results = survey_all(bench, runs, LEAKERS)
    rows = [
        [name, label, *measured(results[f"{name}-{method}"], results[f"{name}-plain"])]
        for name in networks
        for method, label in (("paper", "paper's solver"), ("default", "default"))
    ]
    bench.table("networks", ["model", "method", *COLUMNS], rows)
