"""Secure sums: what they cost in accuracy and in time, and five private sites of which one is killed."""

import math
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
import safetensors.torch
import torch
from flwr.app import Context
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg, Strategy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp
from torch import nn

from fedwitness import ClassicWitnessStrategy, Verifier, run_apps
from fedwitness.client.site import Site
from fedwitness.data import load_dataset
from fedwitness.deployment.common.kit import RECEIVED, Kit
from fedwitness.deployment.common.task import Task
from fedwitness.evidence.entries import Disclosure
from fedwitness.evidence.reading import Evidence
from fedwitness.randomness import _seeded
from fedwitness.settings import load_settings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import State
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.lab import DATA, SERVER, Failed, Lab, open_lab
from fedwitness_benchmarks.leaks import HONEST, federate

ARMS = ("clear", "secure")
MODELS = {"small-cnn": {"name": "small-cnn"}, "with BatchNorm": {"factory": f"{__name__}:normalised"}}
LAST_ROUNDS = 3  # accuracy is their mean, which is steadier than one round's
SITES, TURNS = 10, 3
# Flower's workflow by the peers of a site: all, as under `secure`, and the fewest that it allows.
WORKFLOWS = {"flower": (SITES, SITES // 2 + 1), "flower, 2 peers": (3, 2)}
HOSPITALS = tuple(f"site-{letter}" for letter in "abcde")
VICTIM, KILLED_IN, EPSILON = HOSPITALS[0], 2, 8


def run(bench: Bench) -> None:
    bench.in_parts(_accuracy, _speed, _deployment)


def normalised() -> nn.Module:
    """A small network with BatchNorm, for Fashion-MNIST."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def _accuracy(bench: Bench) -> None:
    models = list(MODELS)[: 1 if bench.size == "smoke" else None]
    cases = [(model, seed, arm) for model in models for seed in bench.seeds for arm in ARMS]
    keys = {case: "{}-seed{}-{}".format(*case).replace(" ", "-") for case in cases}
    results = bench.measure_all({key: partial(_train, bench, *case) for case, key in keys.items()})

    def row(model: str) -> list[Any]:
        clear, secure = ([results[keys[model, seed, arm]] for seed in bench.seeds] for arm in ARMS)
        changes = [ours["accuracy"] - theirs["accuracy"] for ours, theirs in zip(secure, clear, strict=True)]
        error = stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else None
        pairs = [
            [fmean(each[figure] for each in arm) for arm in (clear, secure)] for figure in ("mu", "traced")
        ]
        return [model, fmean(each["accuracy"] for each in clear), fmean(changes), error, *pairs[0], *pairs[1]]

    figures = [f"{figure}, {arm}" for figure in ("mu", "traced (%)") for arm in ARMS]
    bench.table("accuracy", ["model", "clear (%)", "change", "standard error", *figures], map(row, models))


def _train(bench: Bench, model: str, seed: int, arm: str) -> dict[str, float]:
    task = tasks.merged(tasks.fashion(bench), {"model": MODELS[model]})
    if bench.size != "smoke":
        limit = None if bench.size == "full" else 10_000
        task = tasks.merged(task, {"rounds": 15, "data": {"train_limit": limit}, "clients": {"count": SITES}})
    settings = tasks.settings_of(seed, task, {"aggregation": {"secure": arm == "secure"}})
    with tempfile.TemporaryDirectory() as folder, _seeded(f"secure {seed}"):  # both arms get the same noise
        loot = federate(settings, load_dataset(data_settings(settings)), Path(folder))
        run, verifier = Evidence.open(folder), Verifier(folder)
        leaks = {client_name(at): HONEST.make(loot, at) for at in settings.clients.members}
        return {
            "accuracy": 100 * fmean(each.accuracy or 0 for each in list(run.checkpoints)[-LAST_ROUNDS:]),
            "mu": median(run.of_kind(Disclosure)[-1].mu.values()),
            "traced": 100 * fmean(verifier.trace(leak).accused == [name] for name, leak in leaks.items()),
        }


def _speed(bench: Bench) -> None:
    width = 64 if bench.size == "smoke" else 2236  # two square layers of this hold ten million weights
    arms = (*WORKFLOWS, *ARMS)

    def in_turns() -> dict[str, float]:  # a machine's speed drifts
        turns = [
            {arm: _round(arm, width) for arm in arms} for _ in range(1 if bench.size == "smoke" else TURNS)
        ]
        return {arm: median(turn[arm] for turn in turns) for arm in arms}

    seconds = bench.measure("speed", in_turns)
    rows = [[arm, 2 * width * (width + 1), each, each / seconds["flower"]] for arm, each in seconds.items()]
    bench.table("speed", ["run", "weights", "seconds a round", "share of Flower's"], rows)


class _Nudging(NumPyClient):
    """Trains in next to no time, so that a round's time is that of its protocol."""

    def fit(self, parameters: NDArrays, config: dict[str, Scalar]) -> tuple[NDArrays, int, dict[str, Scalar]]:
        return [each * np.float32(0.999) for each in parameters], 100, {}


def _round(arm: str, width: int) -> float:
    """The median CPU seconds of rounds 2 and 3, with the server and all sites in this process."""
    model, times = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)), list[float]()
    start = ndarrays_to_parameters([each.numpy() for each in model.state_dict().values()])
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        strategy: Strategy = FedAvg(
            fraction_evaluate=0,
            min_available_clients=SITES,
            initial_parameters=start,
            evaluate_fn=lambda *_: times.append(time.process_time()),
        )
        with ExitStack() as stack:
            if arm in ARMS:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                settings = {"device": "cpu", "aggregation": {"secure": arm == "secure"}}
                example = torch.randn(16, width)
                strategy = ClassicWitnessStrategy(
                    strategy, model, None, folder, example=example, settings=settings
                )
                stack.callback(strategy.close)
            workflow = DefaultWorkflow(SecAggPlusWorkflow(*WORKFLOWS[arm]) if arm in WORKFLOWS else None)
            workflow(grid, LegacyContext(context, ServerConfig(num_rounds=3), strategy))

    mods: list[Any] = [secaggplus_mod] * (arm in WORKFLOWS)
    client = ClientApp(client_fn=lambda context: _Nudging().to_client(), mods=mods)
    run_apps(server, client, SITES, {"backend": "inline"}, "cpu")
    return median(later - earlier for earlier, later in pairwise(times[1:]))


def _deployment(bench: Bench) -> None:
    result = bench.measure("deployment", _five_private_sites)
    bench.table("deployment", list(result), [list(result.values())])


def _five_private_sites() -> dict[str, Any]:
    config = {"rounds": 4, "data": DATA | {"size": 12}, "aggregation": {"secure": True}}
    with open_lab(config | {"training": {"steps": 5, "lr": 0.1, "batch_size": 64}}, HOSPITALS) as lab:

        def start(site: str) -> None:
            lab.prefixes[site] = ["env", f"XDG_STATE_HOME={lab.folder / 'state' / site}"]
            lab.start(site, "--secure", "--epsilon", EPSILON)

        lab.start(SERVER)
        for site in HOSPITALS:
            start(site)
        # This entry is written when every site has trained, and before the sums begin.
        lab.wait_until(
            lambda: any(e["round"] == KILLED_IN for e in lab.entries("disclosure")), "they trained"
        )
        lab.kill(VICTIM)
        start(VICTIM)
        lab.wait_for_exit()
        audit, rounds = lab.audit(), list(Evidence.open(lab.run).checkpoints)[1:]
        summed = [{part.client for part in each.contributions} for each in rounds]
        if summed[KILLED_IN - 1] != {*HOSPITALS} - {VICTIM} or summed[-1] != {*HOSPITALS}:
            raise Failed(f"The rounds' sums held {summed}.")
        verdict = Verifier(lab.run).trace(_checkpoint_of(lab, VICTIM))
        return {
            "sites in each sum": ", ".join(str(len(each)) for each in summed),
            "seconds a round": median(each.seconds for each in rounds),
            "copies on sites' disks, all traced": audit["traced"],
            "leaker": VICTIM,
            "accused": ", ".join(verdict.accused),
            "basis": verdict.clients[0].basis,
        }


def _checkpoint_of(lab: Lab, name: str) -> State:
    """The site's last training copy, after a round's steps on its data."""
    task, number = Task.of_site(Kit.open(lab.kit(name))), lab.config["rounds"]
    copy = safetensors.torch.load_file(next((lab.kit(name) / RECEIVED).glob(f"*/round-{number}-*")))
    data, _ = task.reading(lab.data(name))
    return Site(name, task.model, data, load_settings(lab.config_file).training).train(copy, number)
