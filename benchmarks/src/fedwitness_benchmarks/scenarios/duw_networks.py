"""The DUW paper's own networks, with BatchNorm and pooled features. At full size, also what slows them."""

from statistics import fmean

from fedwitness.data import load_dataset
from fedwitness.defences.clipping import Bounds
from fedwitness.models import build_model
from fedwitness.simulation.sites import data_settings
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.comparison import COLUMNS, measured, survey_all
from fedwitness_benchmarks.harness import Bench

LEAKERS = 6  # every client: a CPU trains only a few of these networks
_BRIEF: tasks.Table = {
    "rounds": 5,
    "data": {"test_limit": 500},
    "clients": {"count": LEAKERS, "per_round": None},
    "training": {"epochs": 1, "lr": 0.01, "momentum": 0.9, "batch_size": 32},
    "watermark": {"triggers": 50},
}
# At its real size, one run of PreResNet-18 takes five minutes of a core.
_SMALLER: tasks.Table = {"data": {"size": 16}, "watermark": {"triggers": 16}}


def _networks(bench: Bench) -> dict[str, tasks.Table]:
    if bench.size == "smoke":
        return {"small-cnn": tasks.digits(bench)}
    full = bench.size == "full"
    brief, images = (_BRIEF, 3000) if full else (tasks.merged(_BRIEF, _SMALLER), 1200)
    return {
        "preresnet-18": tasks.merged(
            tasks.cifar10(bench), brief, {"data": {"partition": "iid", "train_limit": images}}
        ),
        "digits-cnn": tasks.merged(tasks.digits(bench), brief, {"data": {"train_limit": 1000}}),
    }


def run(bench: Bench) -> None:
    networks, runs = _networks(bench), {}
    for name, task in networks.items():
        task = tasks.merged(task, {"model": {"name": name}})
        runs[f"{name}-paper"] = tasks.merged(task, tasks.paper_method(bench, task["rounds"]))
        runs[f"{name}-default"] = task
        runs[f"{name}-plain"] = tasks.merged(task, tasks.PLAIN_FEDAVG)
        if bench.size != "standard":
            runs |= {f"{name}-{cause}": tasks.merged(task, change) for cause, change in _causes(task).items()}
    results = survey_all(bench, runs, LEAKERS)
    rows = [
        [name, label, *measured(results[f"{name}-{method}"], results[f"{name}-plain"])]
        for name in networks
        for method, label in (("paper", "paper's solver"), ("default", "default"))
    ]
    bench.table("networks", ["model", "method", *COLUMNS], rows)
    if bench.size == "standard":
        return
    causes = ["fixed-bounds", "bounds", "triggers", "default"]
    means = {key: 100 * fmean(fmean(each["curve"]) for each in found) for key, found in results.items()}
    lost = [
        [name, *(round(means[f"{name}-plain"] - means[f"{name}-{c}"], 2) for c in causes)]
        for name in networks
    ]
    bench.table("causes", ["model", *causes], lost)


def _causes(task: tasks.Table) -> dict[str, tasks.Table]:
    """Each alone: the bounds of format 1, today's, and triggers in every copy with no code."""
    settings = tasks.settings_of(0, task)
    data = load_dataset(data_settings(settings))
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    start = {name: parameter.detach() for name, parameter in model.named_parameters()}
    bounds = Bounds.resolve(settings.aggregation, start, private=True)  # which follow no update either
    fixed = {key: getattr(bounds, key) for key in ("update_clip", "model_clip", "model_clip_slope", "noise")}
    return {
        "fixed-bounds": tasks.UNMARKED | {"aggregation": fixed},
        "bounds": tasks.UNMARKED,
        "triggers": tasks.PLAIN_FEDAVG | {"watermark": {"code": False}},
    }
