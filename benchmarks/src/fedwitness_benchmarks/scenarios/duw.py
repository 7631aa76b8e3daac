"""Table 1 of the DUW paper: its figures, its solver as we rebuilt it, and our default."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.comparison import COLUMNS, from_learnt_model, measured, published, survey_all
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import Survey

LEAKERS = 10  # a sample, since each is trained on and traced
TABLE_1 = {
    "cifar10": published(55.83, 0.03, 1.0, 0.9998),
    "digits": published(88.55, 2.34, 0.9909, 0.9895),
    "cifar100": published(57.45, 0.63, 1.0, 0.9998),
}
START_ROUNDS = {"cifar10": 20, "digits": 20, "cifar100": 40}  # the paper's


def tasks_of(bench: Bench) -> dict[str, tasks.Table]:
    chosen = {"digits": tasks.digits(bench)}
    if bench.size != "smoke":
        task = tasks.cifar10(bench)
        chosen["cifar10"] = task if bench.size == "full" else from_learnt_model(bench, task)
    if bench.size == "full":
        chosen["cifar100"] = tasks.cifar100(bench)
    return chosen


def run(bench: Bench) -> None:
    chosen, runs = tasks_of(bench), {}
    for name, task in chosen.items():
        start = START_ROUNDS[name] if bench.size == "full" else tasks.late_start(task)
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
    bench.plot("copies", _copies(list(chosen), results))


def _copies(names: list[str], results: Mapping[str, list[Survey]]) -> Figure:
    """What the paper does not report: the accuracy of the models that clients are handed."""
    figure = Figure(figsize=(4.2 * len(names), 2.3), layout="constrained")
    figure.suptitle("What the mark costs each delivered copy (one dot a copy)", fontsize=11)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False, sharey=True)[0], names, strict=True):
        for height, (method, colour) in enumerate((("default", "tab:blue"), ("paper", "tab:red"))):
            lost = [
                100 * (run["curve"][-1] - copy)
                for run in results[f"{name}-{method}"]
                for copy in run["copies"]
            ]
            axes.scatter(
                lost, height + np.linspace(-0.2, 0.2, len(lost)), 14, colour, alpha=0.6, linewidths=0
            )
        axes.set(title=name, xlabel="points of accuracy below the global model", ylim=(-0.6, 1.6))
        axes.set_yticks([0, 1], ["fedwitness", "paper's solver"])
        axes.spines[["top", "right"]].set_visible(False)
    return figure
