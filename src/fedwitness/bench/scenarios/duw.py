"""Table 1 of the DUW paper: its figures, its solver as we rebuilt it, and our default."""

from fedwitness.bench import tasks
from fedwitness.bench.comparison import COLUMNS, measured, published, survey_all
from fedwitness.bench.harness import Bench

LEAKERS = 10
TABLE_1 = {
    "cifar10": published(55.83, 0.03, 1.0, 0.9998),
    "digits": published(88.55, 2.34, 0.9909, 0.9895),
    "cifar100": published(57.45, 0.63, 1.0, 0.9998),
}
START_ROUNDS = {"cifar10": 20, "digits": 20, "cifar100": 40}


def tasks_of(bench: Bench) -> dict[str, tasks.Table]:
    chosen = {"digits": tasks.digits(bench)}
    if bench.size != "smoke":
        chosen["cifar10"] = tasks.cifar10(bench)
    if bench.size == "full":
        chosen["cifar100"] = tasks.cifar100(bench)
    return chosen


def run(bench: Bench) -> None:
    chosen, runs = tasks_of(bench), {}
    for name, task in chosen.items():
        start = START_ROUNDS[name] if bench.size == "full" else task["rounds"] // 2 + 1
        runs[f"{name}-paper"] = tasks.merged(task, tasks.paper_method(bench, start))
        runs[f"{name}-default"] = task
        runs[f"{name}-plain"] = tasks.merged(task, tasks.PLAIN_FEDAVG)
    results = survey_all(bench, runs, LEAKERS)
    rows = []
    for name in chosen:
        rows.append([name, "published", *TABLE_1[name]])
        for method, label in (("paper", "paper's solver"), ("default", "default")):
            rows.append([name, label, *measured(results[f"{name}-{method}"], results[f"{name}-plain"])])
    bench.table("table-1", ["data", "method", *COLUMNS], rows)
