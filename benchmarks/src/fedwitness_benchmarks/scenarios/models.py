"""Models of other kinds in a wrapped Flower app: what the mark costs, and which leaks are traced."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from fedwitness import Verifier, release
from fedwitness.data import load_dataset
from fedwitness.simulation.sites import client_name
from fedwitness.tensors import State
from fedwitness_benchmarks import large_models, own_leaks, own_tasks, tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.own_apps import OwnApp, federate_app
from fedwitness_benchmarks.own_leaks import AppLeak
from fedwitness_benchmarks.sweep import tables as sweep

Figures = dict[str, Any]
SCALES = {"smoke": 0.05, "standard": 1.0, "full": 4.0}  # of each task's examples
LEAK_EXAMPLES = 500  # on which a leak is scored: within 2 points, which tells a useful one from a broken one


@dataclass(frozen=True)
class Subject:
    build: Callable[[float], OwnApp]
    metric: str
    rounds: int  # few, so that a CPU can repeat them
    leaks: Mapping[str, AppLeak]


def run(bench: Bench) -> None:
    bench.in_parts(_trained_tasks, _large_models, sweep.run)


def _trained_tasks(bench: Bench) -> None:
    chosen = {name: task for name, task in _tasks(bench).items() if bench.size != "smoke" or name == "conv1d"}
    arms = {"plain": _plain, "marked": _marked}
    results = bench.measure_all(
        {
            f"{name}-{arm}-seed{seed}": partial(_seeded, measure, task, SCALES[bench.size], seed)
            for name, task in chosen.items()
            for seed in bench.seeds
            for arm, measure in arms.items()
        }
    )
    costs, leaks = [], []
    for name, task in chosen.items():
        plain, marked = ([results[f"{name}-{arm}-seed{seed}"] for seed in bench.seeds] for arm in arms)
        means = [fmean(run[key] for run in runs) for runs, key in _columns(plain, marked)]
        costs.append([name, task.metric, *means])
        leaks += [[name, label, *_leak_row([run["leaks"][label] for run in marked])] for label in task.leaks]
    bench.table(
        "cost", ["task", "metric", "start", "one site alone", "plain", "wrapped", "released copy"], costs
    )
    header = ["task", "leak", "metric", "released: traced", "lowest score", "training copy: traced"]
    bench.table("leaks", [*header, "lowest net score", "innocents accused", "longest trace (s)"], leaks)


def _large_models(bench: Bench) -> None:
    shapes = ["tiny"] if bench.size == "smoke" else ["135M", "1B"]
    results = bench.measure_all({f"large-{shape}": partial(large_models.measure, shape) for shape in shapes})
    header = [
        "model",
        "first copy (s)",
        "each further copy (s)",
        "writing it (s)",
        "marking (times the model)",
    ]
    rows = [[shape, *_large_row(results[f"large-{shape}"])] for shape in shapes]
    bench.table("large", [*header, "trace (s)", "tracing (times the model)"], rows)


def _tasks(bench: Bench) -> dict[str, Subject]:
    def resnet(scale: float) -> OwnApp:
        source = tasks.settings_of(0, {"data": {"path": bench.data("cifar10")}}).data
        assert source
        return own_tasks.pretrained_resnet(load_dataset(source), scale)

    return {
        "regression": Subject(own_tasks.regression, "RMSE", 12, own_leaks.OF_ANY_MODEL),
        "conv1d": Subject(own_tasks.signals, "accuracy (%)", 10, own_leaks.OF_ANY_MODEL),
        "unet3d": Subject(own_tasks.volumes, "Dice (%)", 6, own_leaks.OF_ANY_MODEL),
        "lora": Subject(own_tasks.language_model, "perplexity", 3, own_leaks.OF_ADAPTERS),
        "text": Subject(own_tasks.text_classifier, "accuracy (%)", 3, own_leaks.OF_PRETRAINED),
        "resnet": Subject(resnet, "accuracy (%)", 3, own_leaks.OF_PRETRAINED),
    }


def _columns(plain: list[Figures], marked: list[Figures]) -> list[tuple[list[Figures], str]]:
    return [(plain, "start"), (plain, "alone"), (plain, "score"), (marked, "score"), (marked, "released")]


def _seeded(
    measure: Callable[[Subject, OwnApp, int], Figures], task: Subject, scale: float, seed: int
) -> Figures:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return measure(task, task.build(scale), seed)


def _plain(task: Subject, app: OwnApp, seed: int) -> Figures:
    alone = copy.deepcopy(app.model)
    for epoch in range(task.rounds):
        app.fit(alone, app.shares[0], epoch)
    together = app.holding(federate_app(app, task.rounds, seed).models[-1])
    return {"start": app.score(app.model), "alone": app.score(alone), "score": app.score(together)}


def _marked(task: Subject, app: OwnApp, seed: int) -> Figures:
    with TemporaryDirectory() as scratch:
        run, out, sites = Path(scratch, "run"), Path(scratch, "copy.safetensors"), range(own_leaks.COALITION)
        example = app.train[0][: app.batch_size]
        outcome = federate_app(app, task.rounds, seed, run=run, example=example, settings={"device": "cpu"})
        released = []
        for site in sites:
            written = release(run, client_name(site), out, model=copy.deepcopy(app.model))
            released.append({name: tensor.clone() for name, tensor in load_file(written).items()})
        held = {"released": released, "training": [outcome.received[site] for site in sites]}
        verifier = Verifier(run)
        leaks = {
            label: {
                kind: _trace(verifier, app, leak, copies, kind == "released") for kind, copies in held.items()
            }
            for label, leak in task.leaks.items()
        }
    score, of_copy = (app.score(app.holding(state)) for state in (outcome.models[-1], released[0]))
    return {"score": score, "released": of_copy, "leaks": leaks}


def _trace(verifier: Verifier, app: OwnApp, leak: AppLeak, copies: Sequence[State], scored: bool) -> Figures:
    model, guilty = leak.make(app, copies), {client_name(site) for site in range(leak.members)}
    with TemporaryDirectory() as scratch:
        suspect, started = _saved(model, leak.form, Path(scratch)), time.perf_counter()
        verdict = verifier.trace(suspect)
    return {
        "seconds": time.perf_counter() - started,
        "metric": app.score(model, LEAK_EXAMPLES)
        if scored and leak.form in ("state_dict", "folder")
        else None,
        "traced": guilty <= set(verdict.accused),
        "score": min(each.score for each in verdict.clients if each.name in guilty),
        "innocents": len(set(verdict.accused) - guilty),
    }


def _saved(model: Any, form: Any, folder: Path) -> State | Path:
    if form == "state_dict":
        return dict(nn.Module.state_dict(model))
    if form == "folder":
        model.save_pretrained(folder)
        return folder
    from fedwitness_benchmarks.gguf_export import write_gguf  # it needs the gguf extra

    return write_gguf(model.state_dict(), model.config, folder / "leak.gguf", form)


def _leak_row(runs: list[Figures]) -> list[Any]:
    metrics = [run["released"]["metric"] for run in runs]
    row: list[Any] = [None if None in metrics else fmean(metrics)]
    for kind in ("released", "training"):
        traced = sum(run[kind]["traced"] for run in runs)
        row += [f"{traced}/{len(runs)}", round(min(run[kind]["score"] for run in runs), 1)]
    both = [each for run in runs for each in run.values()]
    return [*row, sum(each["innocents"] for each in both), round(max(each["seconds"] for each in both), 1)]


def _large_row(figures: Figures) -> list[float]:
    marking, tracing = (figures[f"{job} bytes"] / figures["model bytes"] for job in ("marking", "tracing"))
    return [
        figures["first copy"],
        figures["marking"],
        figures["writing"],
        marking,
        figures["tracing"],
        tracing,
    ]
