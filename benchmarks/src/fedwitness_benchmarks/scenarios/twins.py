"""Attacks on every certificate, as it stands and then with its claim inflated until it breaks."""

import tempfile
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.certify.request import Sampling, Threat
from fedwitness_benchmarks import certified_tasks as tasks
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.tasks import merged
from fedwitness_benchmarks.twins import Trial, twins_for

INFLATIONS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # doubled until the certificate breaks
SAMPLES = 200  # noisy models; with the smaller network, a smoothed twin takes seconds
REPEATS = 60  # of a private run: a few more than it takes to certify against two clients at this noise


@dataclass(frozen=True)
class Case:
    kind: str
    base: tasks.Table
    changes: tasks.Table
    threat: dict[str, Any] = field(default_factory=dict)
    holder: str | None = None


def _attack(round: int, **more: Any) -> tasks.Table:
    return {"attack": {"trigger": "faint", "poison_ratio": 0.05, "round": round, **more}}


LINEAR = tasks.TRACEABLE | {"rounds": 12, "clients": {"count": 10}}
SMALL: tasks.Table = {"data": {"train_limit": 10_000}}
# Every setting of [aggregation] at its default, on clients of unequal size.
DEFAULTS = LINEAR | {"aggregation": {}, "clients": {"count": 20}}
UNEQUAL: tasks.Table = {"data": {"train_limit": 10_000, "partition": "dirichlet", "alpha": 5.0}}
GROUPS = tasks.GROUPS | {"rounds": 3, "clients": {"count": 30, "groups": 15}, "training": {"lr": 0.03}}
GROUP_DATA: tasks.Table = {"data": {"train_limit": 15_000, "size": 14, "test_limit": 2000}}
PRIVATE = tasks.TRACEABLE | {
    "rounds": 1,
    "clients": {"count": 40},
    "training": {"steps": 2, "batch_size": 100, "lr": 5.0, "momentum": 0},
    "watermark": {"enabled": False},
    "privacy": {"noise_multiplier": 5.0},
}
PRIVATE_DATA: tasks.Table = {"data": {"train_limit": 8000, "size": 10, "test_limit": 2000}}
TAKEOVER = {"poison_ratio": 1.0, "scale": 100, "clients": [0, 1]}  # every label flipped
CASES = {
    "groups": Case("disjoint-groups", GROUPS, GROUP_DATA, {"attackers": 3}),
    "groups-attacked": Case(
        "disjoint-groups", GROUPS, GROUP_DATA | _attack(1, shots="multi", **TAKEOVER), {"attackers": 3}
    ),
    "run-off": Case("run-off", GROUPS, GROUP_DATA, {"attackers": 3}),
    "run-off-attacked": Case(
        "run-off", GROUPS, GROUP_DATA | _attack(1, shots="multi", **TAKEOVER), {"attackers": 3}
    ),
    "clipped-cnn": Case(
        "clipped-update", tasks.CLIPPED, {"rounds": 15, "data": {"size": 14, "test_limit": 100}}
    ),
    "clipped-linear": Case(
        "clipped-update", LINEAR, SMALL | {"aggregation": {"update_clip": 0.1}}, {"attackers": 2}
    ),
    "clipped-defaults": Case("clipped-update", DEFAULTS, UNEQUAL),
    "clipped-defaults-attacked": Case("clipped-update", DEFAULTS, UNEQUAL | _attack(12, scale=100)),
    "clipped-copy": Case(
        "clipped-update", DEFAULTS, SMALL | {"aggregation": {"weights": "equal"}}, holder="client-0"
    ),
    "coupling-defaults": Case("coupling", DEFAULTS, UNEQUAL),
    "coupling-copy": Case("coupling", LINEAR, SMALL, {"round": 12}, holder="client-0"),
    "coupling-backbone": Case("coupling", LINEAR, SMALL, {"round": 10, "radius": 1}),
    "coupling-flips": Case("coupling", LINEAR, SMALL, {"attackers": 2, "radius": 1}),
    "coupling-scaled": Case("coupling", LINEAR, SMALL, {"round": 10, "scale": 4}),
    "coupling-attacked": Case("coupling", LINEAR, SMALL | _attack(12), {"scale": 10}),
    "coupling-attacked-by-another": Case("coupling", LINEAR, SMALL | _attack(10, scale=3), {"attackers": 2}),
    "crfl-attacked": Case("crfl", tasks.CRFL, SMALL | {"rounds": 12}),
    "privacy": Case("privacy", PRIVATE, PRIVATE_DATA, {"attackers": 2}),
    "privacy-attacked": Case("privacy", PRIVATE, PRIVATE_DATA | _attack(1, **TAKEOVER)),
}
SMOKE = ("groups", "clipped-cnn", "coupling-backbone", "privacy")


def run(bench: Bench) -> None:
    names = SMOKE if bench.size == "smoke" else CASES
    keys = {(name, seed): f"{name}-seed{seed}" for name in names for seed in bench.seeds}
    results = bench.measure_all({key: partial(_measure, bench, *case) for case, key in keys.items()})
    columns = {
        "attacks": "attacks",
        "certified": "certified",
        "changed": "of which changed",
        "allowed": "allowed",
        "changed_at_all": "changed, certified or not",
        "shift_used": "share of the bound used",
    }
    rows = []
    for case, key in keys.items():
        honest, last = results[key][0], results[key][-1]
        broken = [last["inflation"], last["changed"]] if last["changed"] > last["allowed"] else [None, None]
        rows.append([*case, *(honest[column] for column in columns), *broken])
    header = ["attack", "seed", *columns.values(), "fails when inflated by", "changed then"]
    bench.table("twins", header, rows)


def _measure(bench: Bench, name: str, seed: int) -> list[dict[str, float]]:
    case, smoke, outcomes = CASES[name], bench.size == "smoke", []
    changes = case.changes | {"device": "cpu"}
    with tempfile.TemporaryDirectory() as scratch:
        if name == "coupling-backbone":
            changes |= tasks.on_a_backbone(
                bench, seed, Path(scratch, "backbone"), None if smoke else SMALL["data"]
            )
        if case.kind == "privacy":
            changes = merged(changes, tasks.zeros_and_ones(bench, Path(scratch, "digits.npz")))
        trial = Trial(
            tasks.task(bench, seed, case.base, **changes),
            case.kind,
            Threat(round=2) if smoke else Threat(**case.threat),
            Sampling(sigma=tasks.CLIPPED_SIGMA, samples=20 if smoke else SAMPLES),
            case.holder,
            repeats=2 if smoke else REPEATS,
        )
        twins = twins_for(trial, Path(scratch))
        for inflation in INFLATIONS[: 1 if smoke else None]:
            outcome = twins.attack(inflation)
            outcomes.append({"inflation": inflation, **asdict(outcome)})
            if outcome.changed > outcome.allowed:
                break
    return outcomes
