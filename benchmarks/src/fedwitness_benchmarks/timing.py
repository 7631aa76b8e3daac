"""Pairs of costs, each pair measured in one process so that its ratio means something."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedwitness.data import load_dataset
from fedwitness.evidence.entries import Checkpoint, Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, serialised
from fedwitness.models import build_model
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings
from fedwitness.simulation.backends import run_federation
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import pick_device
from fedwitness.verification.trace import trace
from fedwitness.watermark.images import make_anchors
from fedwitness.watermark.keys import CopyId
from fedwitness.watermark.marker import Marker
from fedwitness.watermark.triggers.paper_solver import PaperSolver
from fedwitness_benchmarks.harness import Value
from fedwitness_benchmarks.survey import accuracy_of

MARKING_SECONDS = 40  # the two sides take turns for this long, since a machine's speed drifts
REPEATS = 5  # of a short job, whose median counts
READING_COMMANDS = ("status", "ledger verify", "ledger list")


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def marking(settings: Settings, clients: int) -> list[float]:
    """Seconds a client for the paper's solver, and for ours with its shared work spread over `clients`."""
    with TemporaryDirectory() as temporary:
        run = Evidence.open(simulate(settings, Path(temporary) / "run"))
        scheme, state, before = run.scheme, run.weights(1), run.weights(0)
        model = run.architecture.build().to(pick_device(settings.device))
    made = make_anchors(scheme.keys, run.recipe.anchors.count, run.start.input_shape, run.recipe.anchors)
    anchors, settled = [scheme.as_inputs(made, model)], run.recipe.triggers.warm_up_rounds + 1
    copies = [CopyId(client_name(index), settled, "train") for index in range(clients)]
    budget = settings.watermark.budget

    def ours() -> None:
        marker = Marker(scheme, model, state, anchors, budget=budget, previous=before)
        for index, copy in enumerate(copies):
            marker.mark(copy, index, clients)

    solver = PaperSolver(settings.watermark.steps, settings.watermark.lr, settings.watermark.beta)
    paper = Marker(scheme, model, state, anchors, budget=budget, code=False, paper_solver=solver)
    turns: list[tuple[float, float]] = []
    while len(turns) < clients and sum(map(sum, turns)) < MARKING_SECONDS:
        # The paper's solver costs the same for every client, so one stands for them all.
        turns.append((seconds_of(partial(paper.mark, copies[0], 0, clients)), seconds_of(ours)))
    theirs, rounds = zip(*turns, strict=True)
    return [median(theirs), median(rounds) / clients]


def rounds(settings: Settings) -> list[float]:
    """The median seconds of a round of Flower's FedAvg and of ours, taking turns on the same clients.

    Both score the new model on the test set. Our first round, which warms the clients up, is left out.
    """
    data = load_dataset(data_settings(settings))
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed)
    model.to(pick_device(settings.device))
    strategy = FedAvg(fraction_evaluate=0, min_available_nodes=settings.clients.count)
    plain: list[float] = []
    ours: list[float] = []

    def score(number: int, arrays: ArrayRecord) -> MetricRecord | None:
        if number == 0:
            return None
        return MetricRecord({"accuracy": accuracy_of(model, dict(arrays.to_torch_state_dict()), data)})

    def serve(grid: Grid, names: Mapping[int, str]) -> None:
        resumed = 0.0

        def take_turn(finished: Checkpoint) -> None:
            nonlocal resumed
            if finished.round > 1:
                ours.append(time.perf_counter() - resumed)
            if finished.round < settings.rounds:
                arrays = ArrayRecord(model.state_dict())
                one_round = partial(strategy.start, grid, arrays, num_rounds=1, evaluate_fn=score)
                plain.append(seconds_of(one_round))
            resumed = time.perf_counter()

        with TemporaryDirectory() as temporary:
            simulate(
                settings, Path(temporary) / "run", on_round=take_turn, dataset=data, clients=(grid, names)
            )

    run_federation(settings, serve, dataset=data)
    return [median(plain), median(ours)]


def peak_memory(settings: Settings) -> float:
    """The most megabytes that a fresh process holds while it runs the federation."""
    return in_fresh_process(_simulate_and_weigh, settings)


def in_fresh_process(job: Callable[..., Value], *arguments: object) -> Value:
    # A process that is forked or spawned from this one would inherit its peak memory.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(job, *arguments).result()


def _simulate_and_weigh(settings: Settings) -> float:
    with TemporaryDirectory() as temporary:
        simulate(settings, Path(temporary) / "run")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def tracing(small: Settings, large: Settings) -> list[float]:
    """The median seconds of `trace` on each run, opening and checking the ledger included."""
    with TemporaryDirectory() as temporary:
        cases = [_leak(each, Path(temporary) / name) for name, each in (("small", small), ("large", large))]

        def check(suspect: Path, run: Path) -> None:
            if trace(suspect, run).accused != [client_name(0)]:
                raise RuntimeError("The timed trace did not name the leaker.")

        times = [[seconds_of(partial(check, *case)) for case in cases] for _ in range(REPEATS)]
    return [median(column) for column in zip(*times, strict=True)]


def commands(settings: Settings, repeats: int) -> dict[str, float]:
    """The median seconds of each command that only reads a run, and of importing torch, in new processes."""
    with TemporaryDirectory() as temporary:
        _, run = _leak(settings, Path(temporary) / "run")
        jobs = {
            f"fedwitness {each}": ["-m", "fedwitness", *each.split(), str(run)] for each in READING_COMMANDS
        }
        jobs["import torch"] = ["-c", "import torch"]
        start = partial(subprocess.run, check=True, capture_output=True)
        return {
            name: median(seconds_of(partial(start, [sys.executable, *arguments])) for _ in range(repeats))
            for name, arguments in jobs.items()
        }


def _leak(settings: Settings, folder: Path) -> tuple[Path, Path]:
    """A run in which a few clients train, with a ledger that lists a copy for every client in every round."""
    simulate(settings, folder)
    suspect = folder.with_suffix(".safetensors")
    with Recorder(folder) as run:
        names = [run.enrol(client_name(index)).client for index in range(settings.clients.count)]
        for model in range(settings.rounds):
            real = run.copies.where(model=model)
            listed = {copy.client for copy in real}
            like = real[0].model_dump(include={"round", "stage", "model", "digest", "marked", "mark_norm"})
            run.record_all(Copy(client=name, **like) for name in names if name not in listed)
        copy = Issuer(run, run.architecture.build(), settings.device).issue(
            names[0], settings.rounds, "release"
        )
        suspect.write_bytes(serialised(copy))
    return suspect, folder
