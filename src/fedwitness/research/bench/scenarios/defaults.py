"""What the default bounds and the marks each cost an honest Flower app, against Flower's own FedAvg."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from statistics import fmean, stdev
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from fedwitness import WitnessStrategy, run_apps
from fedwitness.certify.defences.clipping import Bounds
from fedwitness.data import as_inputs, load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.research.bench import tasks
from fedwitness.research.bench.harness import Bench
from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import state_of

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
EXAMPLES, BATCH_SIZE = 6000, 32  # a tenth of Fashion-MNIST, in batches of the default size
LAST_ROUNDS = 2  # the figure is their mean, which is steadier than one round's


@dataclass(frozen=True)
class LearningTask:
    name: str
    model: nn.Module
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]

    def fit(self, model: nn.Module, rows: Tensor, seed: int) -> None:
        (x, y), optimiser = self.train, OPTIMISERS[self.name](model.parameters())
        loss = mse_loss if y.is_floating_point() else cross_entropy
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        for batch in rows[order].split(BATCH_SIZE):
            optimiser.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimiser.step()

    @torch.no_grad()
    def score(self, model: nn.Module) -> float:
        """The root mean squared error, or the accuracy in per cent."""
        x, y = self.test
        outputs = torch.cat([model(part) for part in x.split(500)])
        if y.is_floating_point():
            return float(mse_loss(outputs, y).sqrt())
        return 100 * float((outputs.argmax(1) == y).float().mean())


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
        return [name, arm, score, round(fmean(changes), 2), error, round(100 * clipped, 1)]

    header = ["task", "arm", "accuracy (%) or RMSE", "change (points, or % of RMSE)", "standard error"]
    bench.table("defaults", [*header, "clipped (%)"], [row(name, arm) for name in names for arm in ARMS])


def _task(bench: Bench, name: str, seed: int) -> LearningTask:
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
    if name == "pretrained":  # on images that no client has
        for epoch in range(2):
            LearningTask("adam", model, (x, y), test).fit(model, torch.arange(EXAMPLES, len(y)), epoch)
    return LearningTask(name, model, (x[:EXAMPLES], y[:EXAMPLES]), test)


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


def _regression(examples: int) -> LearningTask:
    """Two noisy targets in the hundreds, so that the weights must grow far past their start."""
    x = torch.randn(2 * examples, 14)
    y = torch.stack([300 + 80 * x[:, 0] + 30 * x[:, 1] * x[:, 2], 200 + 50 * x[:, 3].abs()], 1)
    y += 10 * torch.randn_like(y)
    model = nn.Sequential(nn.Linear(14, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))
    return LearningTask("regression", model, (x[:examples], y[:examples]), (x[examples:], y[examples:]))


def _measure(task: LearningTask, arm: str, seed: int, rounds: int) -> dict[str, float]:
    server, model, scores = ServerApp(), copy.deepcopy(task.model), []

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        if number > rounds - LAST_ROUNDS:
            model.load_state_dict(arrays.to_torch_state_dict())
            scores.append(task.score(model))

    with tempfile.TemporaryDirectory() as folder:
        strategy: Strategy = FedAvg(fraction_evaluate=0, min_available_nodes=len(SHARES))
        if wrapped := arm not in ("plain", "reordered"):
            shape = task.train[0].shape[1:]
            strategy = WitnessStrategy(strategy, model, shape, folder, settings=_settings(task, arm))

        @server.main()
        def _(grid: Grid, context: Context) -> None:
            strategy.start(grid, ArrayRecord(task.model.state_dict()), rounds, evaluate_fn=evaluate)

        run_apps(
            server, _clients(task, 2 * seed + (arm == "reordered")), len(SHARES), {"backend": "inline"}, "cpu"
        )
        entries = list(Evidence.open(folder).checkpoints) if wrapped else []
    clipped = [(part.norm or 0) > (c.update_clip or 0) for c in entries for part in c.contributions]
    return {"score": fmean(scores), "clipped": fmean(clipped or [False])}


def _settings(task: LearningTask, arm: str) -> tasks.Table:
    table: tasks.Table = {"device": "cpu", "watermark": {"enabled": arm == "bounds and marks"}}
    if arm == "fixed":
        fixed = Bounds.resolve(AggregationSettings(), state_of(task.model), private=True)
        keys = ("update_clip", "model_clip", "model_clip_slope", "noise")
        table["aggregation"] = {key: getattr(fixed, key) for key in keys}
    return table


def _clients(task: LearningTask, seed: int) -> ClientApp:
    app, model, examples = ClientApp(), copy.deepcopy(task.model), len(task.train[1])
    shares = torch.arange(examples).split([round(share * examples) for share in SHARES])

    @app.train()
    def _(message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        number = int(str(message.content.config_records["config"]["server-round"]))
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        task.fit(model, shares[site], hash((seed, number, site)) % 2**32)
        metrics = MetricRecord({"num-examples": len(shares[site])})
        reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(reply, reply_to=message)

    return app
