"""Hostile clients try to get an honest one accused, with the verifier's defence and without it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fedwitness.data import DEMO_DATA, load_dataset
from fedwitness.research.attacks.framing.staging import PLOTS, stage
from fedwitness.research.attacks.framing.trial import attempts
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.framing_models import OTHERS, PLAIN
from fedwitness_benchmarks.harness import Bench

Row = dict[str, Any]


@dataclass(frozen=True)
class Scene:
    plot: str
    settings: tasks.Table = field(default_factory=dict)
    endpoint: bool = False


# Idle clients pull the default clip down to nothing, and with it the update that they want to read.
_UNBOUNDED: tasks.Table = {"aggregation": {"update_clip": "off", "model_clip": "off"}}
_NO_NOISE: tasks.Table = {"aggregation": tasks.PLAIN_FEDAVG["aggregation"]}
_DECAY: tasks.Table = {"training": {"weight_decay": 0.05}}
_ADAM: tasks.Table = {"training": {"optimizer": "adam", "lr": 0.001, "weight_decay": 0.001}}
_TAUGHT: tasks.Table = {"watermark": {"against_distillation": True}, "data": {"test_limit": 1000}}
TIGHT = "the update is the code"  # the most that any update can tell, so its forger should score about mu
SCENES = {
    "one trains honestly": Scene("one-honest"),
    "one steers": Scene("one-steers"),
    "all others train honestly": Scene("all-honest"),
    "all others steer": Scene("all-steer"),
    "head": Scene("head", _UNBOUNDED, endpoint=True),
    "middle layer": Scene("middle", _UNBOUNDED),
    "middle layer, behind decoys": Scene("decoys", _UNBOUNDED),
    "middle layer, default bounds": Scene("decoys"),
    "middle layer, tiny update": Scene("middle", tasks.merged(_UNBOUNDED, {"training": {"lr": 1e-4}})),
    "middle layer, victim's own data": Scene("patient", _UNBOUNDED),
    "weight decay": Scene("silent", tasks.merged(_UNBOUNDED, _DECAY)),
    "Adam": Scene("head", tasks.merged(_UNBOUNDED, _ADAM), endpoint=True),
    "Adam with weight decay": Scene("silent", tasks.merged(_UNBOUNDED, _ADAM), endpoint=True),
    "against distillation": Scene("head", tasks.merged(_UNBOUNDED, _TAUGHT)),
    "every unmarked model": Scene("all-seeing", _UNBOUNDED),
    TIGHT: Scene("code-as-update", _UNBOUNDED),
    "victim keeps its head": Scene("kept-head"),
    "victim keeps its model": Scene("kept-model"),
    "victim keeps its momentum": Scene("kept-momentum", tasks.merged(_UNBOUNDED, _DECAY)),
    "no noise, middle layer": Scene("decoys", _NO_NOISE),
    "no noise, Adam with weight decay": Scene("silent", tasks.merged(_NO_NOISE, _ADAM)),
}
# For the other kinds of layer. Their gradients are small, so the rates are those at which they learn.
_FAST: tasks.Table = {"training": {"lr": 0.05}}
UNSTEERED = {
    "others idle": Scene("idle", tasks.merged(_UNBOUNDED, _FAST)),
    "victim's own data": Scene("informed", tasks.merged(_UNBOUNDED, _FAST)),
    "others idle, Adam with weight decay": Scene("idle", tasks.merged(_UNBOUNDED, _ADAM)),
}
EXAMPLES_EACH = 1024
HEADER = [
    "attempts",
    "framed, defence off",
    "highest score, defence off",
    "framed",
    "highest score",
    "lowest threshold",
]


@dataclass(frozen=True)
class Extent:
    architectures: tuple[str, ...]
    clients: tuple[int, ...]
    scenes: tuple[str, ...]
    side: int  # of the images


SIZES = {
    "smoke": [Extent(("perceptron",), (3,), (TIGHT,), 12)],
    "standard": [
        Extent((*PLAIN,), (2, 4, 10), (*SCENES,), 12),
        Extent((*OTHERS,), (2, 4), (*UNSTEERED,), 12),
    ],
    "full": [
        Extent((*PLAIN,), (2, 3, 4, 6, 10), (*SCENES,), 28),
        Extent((*OTHERS,), (2, 3, 4, 6, 10), (*UNSTEERED,), 28),
    ],
}


def run(bench: Bench) -> None:
    results = bench.measure_all(
        {
            f"{name}-{count}-{_slug(scene)}-seed{seed}": partial(play, name, count, scene, size.side, seed)
            for seed in bench.seeds
            for size in SIZES[bench.size]
            for count in size.clients
            for name in size.architectures
            for scene in size.scenes
        }
    )
    rows = [row for result in results.values() for row in result]
    traced = [row for row in rows if row["form"] != "guess"]
    for column, shown in [
        *((c, traced) for c in ("scene", "route", "architecture", "clients")),
        ("form", rows),
    ]:
        values = dict.fromkeys(row[column] for row in shown)
        lines = [[value, *summary([row for row in shown if row[column] == value])] for value in values]
        bench.table(f"by-{column}", [column, *HEADER], lines)
    tight = [
        row
        for row in rows
        if (row["scene"], row["route"], row["form"], row["rank"]) == (TIGHT, "drift", "guess", None)
    ]
    bench.table(
        "tightness",
        ["architecture", "clients", "mu", "score, defence off"],
        [[row["architecture"], row["clients"], row["mu"], round(row["unguarded"], 1)] for row in tight],
    )
    bench.table("framing", HEADER, [summary(traced)])


def summary(rows: list[Row]) -> list[Any]:
    return [
        len(rows),
        sum(row["unguarded"] >= row["threshold"] for row in rows),
        round(max(row["unguarded"] for row in rows), 1),
        sum(bool(row["framed"]) for row in rows),
        round(max(row["score"] for row in rows), 1),
        round(min(row["threshold"] for row in rows), 1),
    ]


def play(
    architecture: str,
    clients: int,
    name: str,
    side: int,
    seed: int,
    edit: Callable[[Path], None] | None = None,
) -> list[Row]:
    """`edit` gets the run folder before anything is traced."""
    scene = (SCENES | UNSTEERED)[name]
    source = {"name": DEMO_DATA.stem, "size": side, "train_limit": EXAMPLES_EACH * clients, "test_limit": 10}
    task = {"device": "cpu", "data": source, "clients": {"count": clients}}
    settings = tasks.settings_of(seed, task, scene.settings)
    assert settings.data
    data = load_dataset(settings.data)
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as scratch:
        torch.default_generator.manual_seed(seed)
        model = (PLAIN | OTHERS)[architecture](data.input_shape, data.classes)
        staged = stage(PLOTS[scene.plot], settings, data, model, Path(scratch, "run"))
        if edit:
            edit(staged.run)
        about = {"scene": name, "architecture": architecture, "clients": clients}
        return [about | asdict(attempt) for attempt, _ in attempts(staged, model, endpoint=scene.endpoint)]


def _slug(name: str) -> str:
    return "-".join("".join(c for c in name.lower() if c.isalnum() or c == " ").split())
