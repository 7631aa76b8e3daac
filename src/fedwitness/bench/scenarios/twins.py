"""Attacks on every proved certificate, as it stands and then with its claim inflated until it breaks."""

import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.bench import certified_tasks as tasks
from fedwitness.bench.harness import Bench
from fedwitness.bench.twins import Twins
from fedwitness.certificates.request import Sampling, Threat

INFLATIONS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
SHORT: tasks.Table = {"rounds": 20, "device": "cpu", "aggregation": {"noise": "off"}}
UNCLIPPED = {"update_clip": "off", "model_clip": "off"}
CASES: dict[str, tuple[str, tasks.Table, tasks.Table, dict[str, Any]]] = {
    "groups": (
        "disjoint-groups",
        tasks.GROUPS,
        {
            "rounds": 3,
            "clients": {"count": 30, "groups": 15},
            "data": {"train_limit": 15_000},
            "aggregation": UNCLIPPED,
        },
        {"attackers": 3},
    ),
    "clipped-cnn": ("clipped-update", tasks.CLIPPED, {"rounds": 15, "data": {"test_limit": 500}}, {}),
    "clipped-linear": (
        "clipped-update",
        tasks.TRACEABLE,
        {"rounds": 20, "device": "cpu", "aggregation": {"update_clip": 0.1}},
        {"attackers": 3},
    ),
    "coupling-backbone": ("coupling", tasks.TRACEABLE, SHORT, {"round": 18, "radius": 0}),
    "coupling-flips": ("coupling", tasks.TRACEABLE, SHORT, {"round": 10, "attackers": 2, "radius": 1}),
    "coupling-last-round": ("coupling", tasks.TRACEABLE, SHORT, {"round": 20, "attackers": 2, "radius": 1}),
    "coupling-scaled": ("coupling", tasks.TRACEABLE, SHORT, {"round": 18, "scale": 4}),
}


def run(bench: Bench) -> None:
    keys = {(name, seed): f"{name}-seed{seed}" for name in CASES for seed in bench.seeds}
    results = bench.measure_all({key: partial(_measure, bench, *case) for case, key in keys.items()})
    rows = []
    for case, key in keys.items():
        honest, last = results[key][0], results[key][-1]
        broken = [last["inflation"], last["changed"]] if last["changed"] > last["allowed"] else [None, None]
        rows.append(
            [*case, *(honest[k] for k in ("certified", "changed", "allowed", "changed_at_all")), *broken]
        )
    header = ["attack", "seed", "certified", "of which changed", "allowed", "changed, certified or not"]
    bench.table("twins", [*header, "fails when inflated by", "changed then"], rows)


def _measure(bench: Bench, name: str, seed: int) -> list[dict[str, float]]:
    kind, base, changes, threat = CASES[name]
    smoke, outcomes = bench.size == "smoke", []
    if smoke:
        threat = threat | {"round": None, "attackers": 1}
    with tempfile.TemporaryDirectory() as scratch:
        if name == "coupling-backbone":
            changes = (
                changes | tasks.on_a_backbone(bench, seed, Path(scratch, "backbone")) | {"device": "auto"}
            )
        sampling = Sampling(sigma=tasks.CLIPPED_SIGMA, samples=20 if smoke else 1000)
        twins = Twins(
            tasks.task(bench, seed, base, **changes), kind, Threat(**threat), Path(scratch), sampling
        )
        for inflation in INFLATIONS[: 1 if smoke else None]:
            outcome = twins.attack(inflation)
            outcomes.append({"inflation": inflation, **asdict(outcome)})
            if outcome.changed > outcome.allowed:
                break
    return outcomes
