"""The proved certificates on MNIST. Every run is marked, and every client's released copy is traced."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Sampling, Threat
from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.reading import Evidence
from fedwitness.server.release import release
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import certified_tasks as tasks
from fedwitness_benchmarks.harness import Bench

# Each run's settings, the certificate that it is for, and the number of attackers.
CASES = {
    "groups": (tasks.GROUPS, "run-off", 10),
    "clipped": (tasks.CLIPPED, "clipped-update", 1),
    "backbone": (tasks.TRACEABLE, "coupling", 1),
    "pixels": (tasks.TRACEABLE, "coupling", 1),
}
SMOOTHED_EXAMPLES = 1000  # a tenth of the test split, since smoothing a network is slow


def run(bench: Bench) -> None:
    keys = {(name, seed): f"{name}-seed{seed}" for name in CASES for seed in bench.seeds}
    results = bench.measure_all({key: partial(_measure, bench, *case) for case, key in keys.items()})
    columns = [
        "kind",
        "proved",
        "attackers",
        "examples",
        "accuracy",
        "certified",
        "median",
        "traced",
        "clients",
    ]
    rows = []
    for (name, seed), key in keys.items():
        found = results[key]
        rows.append([name, seed, *(found[column] for column in columns)])
        if majority := found.get("majority"):
            rows.append([f"{name}, by majority", seed, *((found | majority)[column] for column in columns)])
    bench.table("certificates", ["run", "seed", *columns], rows)


def _measure(bench: Bench, name: str, seed: int) -> dict[str, Any]:
    base, kind, attackers = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        changes: tasks.Table = {"device": "cpu"} if name == "pixels" else {}
        data = tasks.HALVED if bench.size == "standard" and name != "pixels" else {}
        if name == "backbone":
            changes = tasks.on_a_backbone(bench, seed, Path(scratch, "backbone"), data)
        settings = tasks.task(bench, seed, base, data=data, **changes)
        folder = tasks.train_unscored(settings, Path(scratch, "run"))
        sampling = Sampling(sigma=tasks.CLIPPED_SIGMA, samples=20 if bench.size == "smoke" else 1000)
        examples = SMOOTHED_EXAMPLES if name == "clipped" else None
        result = certify_run(
            folder, Threat(attackers=attackers), sampling, examples=examples, device=settings.device
        )
        traced = sum(_traced(each, Path(scratch, "copy.safetensors")) for each in run_folders(folder))
    described = result.document()["certificates"]
    found = next(each for each in described if each["kind"] == kind)
    if kind == "run-off":  # the same models also vote by majority
        vote = next(each for each in described if each["kind"] == "disjoint-groups")
        found["majority"] = {key: vote[key] for key in ("kind", "proved", "accuracy")} | _certified(vote)
    return found | {
        **_certified(found),
        "attackers": attackers,
        "examples": len(result.rows),
        "traced": traced,
        "clients": settings.clients.count,
        "curves": {e["kind"]: e["levels"][-1]["curve"] for e in described if e["levels"]},
    }


def _certified(described: dict[str, Any]) -> dict[str, Any]:
    median = described["levels"][0]["median"] if described["levels"] else None
    return {"certified": described["certified_accuracy"], "median": median}


def _traced(run: Path, file: Path) -> int:
    copies = {name: release(run, name, file.with_stem(name)) for name in Evidence.open(run).clients}
    verifier = Verifier(run)
    return sum(list(verifier.trace(copy).accused) == [name] for name, copy in copies.items())
