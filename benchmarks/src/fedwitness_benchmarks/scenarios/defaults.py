"""What the default bounds and the marks each cost an honest Flower app, against Flower's own FedAvg."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fedwitness.data import as_inputs, load_dataset
from fedwitness.defences.clipping import Bounds
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import state_of
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.own_apps import OwnApp, federate_app
from fedwitness_benchmarks.own_tasks import regression_data, regression_model

OPTIMISERS: dict[str, Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=1e-3),
    "regression": partial(torch.optim.Adam, lr=3e-2),
    "pretrained": partial(torch.optim.Adam, lr=1e-4),
}
# "reordered" is plain FedAvg with other batches: how far two runs differ by chance alone. "fixed" has the
# bounds of format 1, which came from the starting model's norm, and no marks.
ARMS = ("plain", "reordered", "fixed", "bounds", "bounds and marks")
SHARES = (0.15, 0.2, 0.3, 0.35)  # uneven, so that honest updates differ in length
# Short runs, which a CPU can repeat for every arm and seed.
ROUNDS = {"sgd": 8, "adam": 8, "regression": 12, "pretrained": 3}
EXAMPLES = 6000  # a tenth of Fashion-MNIST


def run(bench: Bench) -> None:
    task_of = lru_cache(1)(partial(_task, bench))
    names = ["regression"] if bench.size == "smoke" else list(OPTIMISERS)

    def measure(name: str, seed: int, arm: str) -> dict[str, float]:
        return _measure(task_of(name, seed), arm, seed, 2 if bench.size == "smoke" else ROUNDS[name])

    def key(name: str, seed: int, arm: str) -> str:
        return f"{name}-{arm.replace(' ', '-')}-seed{seed}"

    cases = [(name, seed, arm) for name in names for seed in bench.seeds for arm in ARMS]
    results = bench.measure_all({key(*case): partial(measure, *case) for case in cases})

    def row(name: str, arm: str) -> list[Any]:
        ours, plain = ([results[key(name, s, each)] for s in bench.seeds] for each in (arm, "plain"))
        unit = 100 / fmean(each["score"] for each in plain) if name == "regression" else 1
        changes = [unit * (a["score"] - b["score"]) for a, b in zip(ours, plain, strict=True)]
        error = round(stdev(changes) / math.sqrt(len(changes)), 2) if len(changes) > 1 else None
        score, clipped = (fmean(each[figure] for each in ours) for figure in ("score", "clipped"))
        units = ("", "%") if name == "regression" else ("%", "")
        return [name, arm, score, round(fmean(changes), 2), error, round(100 * clipped, 1), *units]

    header = ["task", "arm", "accuracy (%) or RMSE", "change (points, or % of RMSE)", "standard error"]
    header += ["clipped (%)", "unit", "unit of change"]
    bench.table("defaults", header, [row(name, arm) for name in names for arm in ARMS])


def _task(bench: Bench, name: str, seed: int) -> OwnApp:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "regression":
            return _regression(300 if bench.size == "smoke" else EXAMPLES)
        table = tasks.settings_of(seed, {"data": {"path": bench.data("fashion-mnist")}}).data
        assert table is not None
        data = load_dataset(table)
        rows = torch.randperm(len(data.y_train))[: 3 * EXAMPLES]
        x, y = as_inputs(data.x_train[rows]), data.y_train[rows].long()
        model, test = _lenet(), (as_inputs(data.x_test), data.y_test.long())
    app = OwnApp(model, (x, y), test, _shares(EXAMPLES), OPTIMISERS["adam"])
    for epoch in range(2 * (name == "pretrained")):  # on images that no client has
        app.fit(model, torch.arange(EXAMPLES, len(y)), epoch)
    return replace(app, optimiser=OPTIMISERS[name])


def _shares(examples: int) -> tuple[Tensor, ...]:
    return torch.arange(examples).split([round(share * examples) for share in SHARES])


def _lenet() -> nn.Module:
    """The shape of the network in Flower's PyTorch examples."""
    features = [
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    dense = [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*features, nn.Flatten(), *dense)


def _regression(examples: int) -> OwnApp:
    x, y = regression_data(2 * examples)
    data = (x[:examples], y[:examples]), (x[examples:], y[examples:]), _shares(examples)
    return OwnApp(regression_model(), *data, OPTIMISERS["regression"], mse_loss, mse_loss, math.sqrt)


def _measure(app: OwnApp, arm: str, seed: int, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        wrapped = arm not in ("plain", "reordered")
        x = app.train[0]
        # `input_shape` says that the model is a classifier.
        inputs = {"example": x[: app.batch_size]} if app.loss is mse_loss else {"input_shape": x.shape[1:]}
        wrapping = {**inputs, "run": folder, "settings": _settings(app, arm)}
        outcome = federate_app(app, rounds, 2 * seed + (arm == "reordered"), **(wrapping if wrapped else {}))
        entries = list(Evidence.open(folder).checkpoints) if wrapped else []
    clipped = [(part.norm or 0) > (c.update_clip or 0) for c in entries for part in c.contributions]
    # The mean of two rounds is steadier than the last alone.
    score = fmean(app.score(app.holding(state)) for state in outcome.models)
    return {"score": score, "clipped": fmean(clipped or [False])}


def _settings(app: OwnApp, arm: str) -> tasks.Table:
    table: tasks.Table = {"device": "cpu", "watermark": {"enabled": arm == "bounds and marks"}}
    if arm == "fixed":
        fixed = Bounds.resolve(AggregationSettings(), state_of(app.model), private=True)
        keys = ("update_clip", "model_clip", "model_clip_slope", "noise")
        table["aggregation"] = {key: getattr(fixed, key) for key in keys}
    return table
