"""Sites with budgets of their own, beside plain Opacus in plain Flower: accuracy, time and tracing."""

import time
import warnings
from collections import defaultdict
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from fedwitness.client.app import make_client_app
from fedwitness.data import Dataset, as_inputs, load_dataset
from fedwitness.evidence.recording import Recorder
from fedwitness.flower.records import from_record
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings
from fedwitness.simulation import inline_grid
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites, data_settings
from fedwitness.tensors import State
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import accuracy_of

EPSILONS = (3, 8)
LAST = 3  # rounds whose accuracies are averaged, since each round's noise moves that by a point
HOSPITALS: tasks.Table = {
    "rounds": 10,
    "device": "cpu",
    "model": {"name": "mlp"},
    "data": {"partition": "iid", "train_limit": 20_000, "size": 14},
    "clients": {"count": 5},
    "training": {"batch_size": 128, "lr": 0.2},  # the best of 0.025 to 0.4, without marks
}
SIDES: dict[str, tasks.Table] = {"plain": {}, "ours": {}, "unnoised": {"aggregation": {"noise": "off"}}}
SMOKE: tasks.Table = {"model": {"name": "softmax"}, "data": {"partition": "iid"}}


def run(bench: Bench) -> None:
    task = tasks.merged(tasks.fashion(bench), SMOKE if bench.size == "smoke" else HOSPITALS)
    epsilons, sides = (EPSILONS[:1], [*SIDES][:2]) if bench.size == "smoke" else (EPSILONS, [*SIDES])
    results = bench.measure_all(
        {
            f"{name}-{epsilon}-{seed}": partial(
                _plain if name == "plain" else _ours,
                tasks.settings_of(seed, task, SIDES[name], {"site_privacy": {"epsilon": epsilon}}),
            )
            for seed, epsilon, name in product(bench.seeds, epsilons, sides)
        }
    )
    rows = []
    for epsilon, name in product(epsilons, sides):
        runs = [results[f"{name}-{epsilon}-{seed}"] for seed in bench.seeds]
        means = [fmean(each[key] for each in runs) for key in ("accuracy", "noise", "seconds")]
        rows.append([epsilon, name, *means, *(_tracing(runs) if name != "plain" else [None] * 5)])
    header = ["epsilon", "by", "accuracy", "noise multiplier", "CPU seconds", "of releases"]
    bench.table("site-privacy", [*header, "sent", "trained", "released", "innocents accused"], rows)


def _tracing(runs: list[dict[str, Any]]) -> list[Any]:
    traced = [[hit for each in runs for hit in each["traced"][k]] for k in ("sent", "trained", "released")]
    accuracy, innocents = fmean(each["released"] for each in runs), sum(each["innocents"] for each in runs)
    return [accuracy, *(f"{sum(hits)}/{len(hits)}" for hits in traced), innocents]


def _ours(settings: Settings) -> dict[str, Any]:
    """Each copy is traced as it was sent, and as its site trained it."""
    data, leaks = load_dataset(data_settings(settings)), defaultdict[str, list[tuple[str, State]]](list)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary, "run")
        sites = SimulatedSites(settings, data, settings.clients.members, settings.device, folder)
        honest, leaking = make_client_app(sites), ClientApp()

        @leaking.train()
        def train(message: Message, context: Context) -> Message:
            reply, name = honest(message, context), grid.names[context.node_id]
            for kind, each in (("sent", message), ("trained", reply)):
                leaks[kind].append((name, from_record(each.content.array_records["arrays"])))
            return reply

        started = time.process_time()
        with inline_grid(leaking, settings.clients.count) as grid:
            simulate(settings, folder, dataset=data, clients=(grid, grid.names))
        seconds = time.process_time() - started
        with Recorder(folder) as run:
            issuer = Issuer(run, run.architecture.build(), settings.device)
            leaks["released"] = [(n, issuer.issue(n, run.latest.round, "release")) for n in list(run.clients)]
        verifier = Verifier(folder, device=settings.device)
        named = {
            k: [(n, verifier.trace(_halved(leak)).accused) for n, leak in each] for k, each in leaks.items()
        }
        payments = [each for files in sites.accounts.values() for each in files.read().payments]
        return {
            "accuracy": fmean(each.accuracy or 0 for each in run.checkpoints[-LAST:]),
            "noise": fmean(each.noise_multiplier for each in payments),
            "seconds": seconds,
            "released": fmean(accuracy_of(issuer.model, copy, data) for _, copy in leaks["released"]),
            "traced": {kind: [name in accused for name, accused in each] for kind, each in named.items()},
            "innocents": sum(len({*accused} - {name}) for each in named.values() for name, accused in each),
        }


def _halved(state: State) -> State:
    """In half precision, since an exact copy would be found by its digest alone."""
    return {name: tensor.half() for name, tensor in state.items()}


def _plain(settings: Settings) -> dict[str, Any]:
    """Flower's FedAvg, and Opacus's PrivacyEngine with the noise that its default accountant allows."""
    from opacus import PrivacyEngine  # it sets up logging as it loads
    from opacus.accountants.utils import get_noise_multiplier

    data, budget, training = load_dataset(data_settings(settings)), settings.site_privacy, settings.training
    assert budget
    sites, app = SimulatedSites(settings, data, settings.clients.members, "cpu"), ClientApp()
    noises, accuracies = list[float](), list[float]()

    @cache
    def noise_for(batches: int) -> float:
        steps = batches * settings.rounds
        target = {"target_epsilon": budget.epsilon, "target_delta": budget.delta}
        return float(get_noise_multiplier(**target, sample_rate=1 / batches, steps=steps, accountant="prv"))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        own: Dataset = sites.data_of(int(context.node_config["partition-id"]))
        model, batches = (
            sites.new_model(),
            DataLoader(TensorDataset(own.x_train, own.y_train), training.batch_size),
        )
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        noises.append(noise_for(len(batches)))
        private, optimizer, batches = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), training.lr, training.momentum),
            data_loader=batches,
            noise_multiplier=noises[-1],
            max_grad_norm=budget.max_grad_norm,
        )
        for x, y in batches:
            optimizer.zero_grad()
            cross_entropy(private(as_inputs(x)), y).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(own.y_train)})
        return Message(
            RecordDict({"arrays": ArrayRecord(model.state_dict()), "m": metrics}), reply_to=message
        )

    def score(_: int, arrays: ArrayRecord) -> None:
        accuracies.append(accuracy_of(model, from_record(arrays), data))

    model, started = sites.new_model(), time.process_time()
    with inline_grid(app, settings.clients.count) as grid, warnings.catch_warnings(action="ignore"):
        FedAvg(fraction_evaluate=0).start(
            grid, ArrayRecord(model.state_dict()), settings.rounds, evaluate_fn=score
        )
    seconds = time.process_time() - started
    return {
        "accuracy": fmean(accuracies[-LAST:]),
        "noise": fmean(noises),
        "seconds": seconds,
    }
