"""Table 6 of the DUW paper: more and more clients, and then more clients than the model has features."""

from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.comparison import COLUMNS, from_learnt_model, measured, published, survey_all
from fedwitness_benchmarks.harness import Bench

LEAKERS = 8  # a small sample, since each is read against every client's triggers
TABLE_6 = {
    40: published(88.55, 2.34, 0.9909, 0.9895),
    400: published(85.97, -3.32, 0.9521, 0.9267),
    600: published(82.76, -0.35, 0.7337, 0.6383),
}
# Small shares of data would learn little in few rounds, so the work of a round is held fixed.
SAMPLED: tasks.Table = {
    "rounds": 12,
    "clients": {"per_round": 24},
    "training": {"steps": 19},
    "watermark": {"triggers": 32},
}


def run(bench: Bench) -> None:
    counts = [5] if bench.size == "smoke" else [2000, 600, 400, 40]
    task = tasks.digits(bench)
    if bench.size == "standard":
        task = tasks.merged(from_learnt_model(bench, task), SAMPLED)
    start = 20 if bench.size == "full" else tasks.late_start(task)
    methods = {"paper": tasks.paper_method(bench, start), "default": {}, "plain": tasks.PLAIN_FEDAVG}
    runs = {
        f"{count}-{method}": tasks.merged(task, change, {"clients": {"count": count}})
        for count in counts
        for method, change in methods.items()
    }
    results = survey_all(bench, runs, LEAKERS)
    rows = []
    for count in sorted(counts):
        if count in TABLE_6:
            rows.append([count, "published", *TABLE_6[count]])
        for method, label in (("paper", "paper's solver"), ("default", "default")):
            rows.append([count, label, *measured(results[f"{count}-{method}"], results[f"{count}-plain"])])
    bench.table("table-6", ["clients", "method", *COLUMNS], rows)
