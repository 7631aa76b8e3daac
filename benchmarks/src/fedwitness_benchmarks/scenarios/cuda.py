"""On a GPU: the cost of marking, copies that cross between devices, and Ray workers that share the card."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings
from fedwitness.simulation.simulate import simulate
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks, timing
from fedwitness_benchmarks.harness import Bench

DEVICES = ("cpu", "cuda")
MARKED_CLIENTS = 40  # as in `main`
RAY_WORKERS = 4  # any few show that they can share a card


def run(bench: Bench) -> None:
    if not torch.cuda.is_available():
        raise InputError("This scenario needs a CUDA device, and torch finds none here.")
    seed, brief = bench.seeds[0], tasks.brief_runs(bench)
    trained = {"device": "cuda", "training": {"steps": 100}}
    models = {name: tasks.settings_of(seed, table, trained) for name, table in brief.items()}
    shared = {
        "rounds": 3,
        "clients": {"count": 2 * RAY_WORKERS, "per_round": None},
        "simulation": {"backend": "ray", "workers": RAY_WORKERS},
    }
    on_ray = tasks.settings_of(seed, next(iter(brief.values())), trained, shared)
    jobs: dict[str, Any] = {f"ray-seed{seed}": partial(_sharing, on_ray)}
    for name, settings in models.items():
        jobs[f"marking-{name}-seed{seed}"] = partial(timing.marking, settings, MARKED_CLIENTS)
        jobs[f"crossing-{name}-seed{seed}"] = partial(_crossing, settings)
    results = bench.measure_all(jobs)
    times = {name: results[f"marking-{name}-seed{seed}"] for name in reversed(models)}
    bench.table(
        "marking",
        ["model", "default (s a client)", "paper's solver", "ratio"],
        [[name, ours, paper, ours / paper] for name, (paper, ours) in times.items()],
    )
    bench.table(
        "crossing",
        ["model", "marked on", "traced on", "traced", "log10 p", "WSR"],
        [[name, *row] for name in reversed(models) for row in results[f"crossing-{name}-seed{seed}"]],
    )
    sharing = results[f"ray-seed{seed}"]
    bench.table("ray", list(sharing), [list(sharing.values())])


def _crossing(settings: Settings) -> list[list[Any]]:
    rows = []
    with TemporaryDirectory() as temporary:
        folder = simulate(settings, Path(temporary) / "run")
        for marked_on in DEVICES:
            client = f"marked on {marked_on}"
            with Recorder(folder) as run:
                copy = Issuer(run, run.architecture.build(), marked_on).issue(
                    client, settings.rounds, "release"
                )
            for traced_on in DEVICES:
                verdict = Verifier(folder, device=traced_on).trace(copy)
                own = next(each for each in verdict.clients if each.name == client)
                rows.append([marked_on, traced_on, verdict.accused == [client], round(own.log10_p), own.wsr])
    return rows


def _sharing(settings: Settings) -> dict[str, Any]:
    """The clients' device is "cuda", so one that could not reach the card would lose its update."""
    with TemporaryDirectory() as temporary:
        rounds = Evidence.open(simulate(settings, Path(temporary) / "run")).checkpoints[1:]
        return {
            "model": settings.model.name,
            "cards": torch.cuda.device_count(),
            "workers": settings.simulation.workers,
            "updates asked for": settings.rounds * settings.clients.count,
            "accepted": sum(len(each.contributions) for each in rounds),
            "seconds, last round": rounds[-1].seconds,
        }
