"""Leakers serve their copies, and the verifier sees only the answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from fedwitness.data import Dataset, load_dataset, load_images
from fedwitness.evidence.recording import Recorder
from fedwitness.models import accuracy
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.research.bench import tasks
from fedwitness.research.bench.harness import Bench, shared
from fedwitness.research.bench.leaks import Loot, federate
from fedwitness.server.issuer import Issuer
from fedwitness.simulation.sites import client_name
from fedwitness.tensors import State
from fedwitness.verification.blackbox.local import predictor_of
from fedwitness.verification.blackbox.trace import trace_endpoint
from fedwitness.verification.trace import Verifier

DISTILLING_IMAGES = 10_000  # a round number that a CPU can train on
Figures = dict[str, Any]


@dataclass(frozen=True)
class Aftermath:
    bench: Bench
    data: Dataset
    loot: Loot
    verifier: Verifier
    last_round: list[int]  # the clients that took part in it; the first is the leaker
    released: list[State]  # their copies of the final model

    def copy(self) -> State:
        return self.released[0]

    def training_copy(self) -> State:
        return self.loot.copies[self.last_round[0]][-1]

    def attacked(self, name: str, **options: Any) -> State:
        return apply_attack(name, self.loot.leaker(self.last_round[0]), [self.copy()], **options)

    def mean_of(self, size: int) -> State:
        return apply_attack("mean", self.loot.leaker(self.last_round[0]), self.released[:size])

    def unmarked(self) -> State:
        evidence = self.verifier.runs[0]
        return evidence.weights(evidence.latest.model)

    def unrelated(self) -> State:
        return self.attacked("reinitialise", strength=len(self.copy()), epochs=10)

    def distilled(self, source: str) -> State:
        leaker = self.loot.leaker(self.last_round[0])
        channels, height, width = leaker.x.shape[1:]
        if source == "noise":
            shape = (DISTILLING_IMAGES, channels, height, width)
            images = (torch.rand(shape, generator=leaker.generator()) < 0.25).byte() * 255
        else:
            images = load_images(self.bench.data(source), (channels, height, width), DISTILLING_IMAGES)
        student = replace(leaker, x=images.to(leaker.x.device), y=leaker.y.new_zeros(len(images)))
        return apply_attack("distil", student, [self.copy()], lr=1e-3, optimizer="adam", epochs=10)


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "scores": lambda logits: logits.softmax(1).round(decimals=3),
    "labels": lambda logits: logits.argmax(1),
}


@dataclass(frozen=True)
class Questioning:
    suspect: str
    form: str
    queries: int

    def key(self, part: str, seed: int) -> str:
        return f"{part}-{self.form}-{self.queries}-{self.suspect.replace(' ', '-')}-seed{seed}"


def _distilled(source: str) -> tuple[Callable[[Aftermath], State], int]:
    return partial(Aftermath.distilled, source=source), 1


# How each suspect is made, and how many clients' copies went into it.
SUSPECTS: dict[str, tuple[Callable[[Aftermath], State], int]] = {
    "the copy": (Aftermath.copy, 1),
    "training copy": (Aftermath.training_copy, 1),
    "tuned 1 epoch": (lambda scene: scene.attacked("fine-tune", epochs=1), 1),
    "tuned 10 epochs": (lambda scene: scene.attacked("fine-tune", epochs=10), 1),
    "8-bit": (lambda scene: scene.attacked("quantise", strength=8), 1),
    "mean of 5": (lambda scene: scene.mean_of(5), 5),
    "distilled on task images": _distilled("fashion-mnist"),
    "distilled on digits": _distilled("mnist"),
    "distilled on noise": _distilled("noise"),
    "unmarked model": (Aftermath.unmarked, 0),
    "unrelated model": (Aftermath.unrelated, 0),
}


def _cases(form: str, queries: int, *suspects: str) -> list[Questioning]:
    return [Questioning(suspect, form, queries) for suspect in suspects]


@dataclass(frozen=True)
class Part:
    """One federation for each seed, and what is traced in it."""

    task: Callable[[Bench], tasks.Table]
    changes: tasks.Table
    cases: list[Questioning]
    most_seeds: int | None = None  # at the standard size


_FASHION: tasks.Table = {"rounds": 12, "clients": {"count": 100, "per_round": 50}, "training": {"lr": 0.02}}
_CIFAR: tasks.Table = {"rounds": 40, "clients": {"per_round": 10}, "data": {"partition": "iid"}}
_HYBRID: tasks.Table = {"watermark": {"common_mark": True}}
_TUNED = ("tuned 1 epoch", "tuned 10 epochs")
_INNOCENT = ("unmarked model", "unrelated model")
_DISTILLED = [name for name in SUSPECTS if name.startswith("distilled")]
PARTS = {
    "resnet": Part(
        tasks.cifar10,
        _CIFAR,
        [*_cases("scores", 1000, "the copy", "tuned 1 epoch"), Questioning("the copy", "labels", 2000)],
        most_seeds=0,
    ),
    "cnn": Part(
        tasks.fashion,
        _FASHION,
        [
            *_cases("labels", 5000, "the copy", *_TUNED, "unmarked model"),
            Questioning("the copy", "scores", 200),
            *_cases("scores", 1000, "the copy", "training copy", "8-bit", "mean of 5", *_TUNED, *_INNOCENT),
        ],
    ),
    "distillation": Part(tasks.fashion, _FASHION, _cases("scores", 5000, *_DISTILLED), most_seeds=1),
    "hybrid": Part(
        tasks.fashion,
        _FASHION | _HYBRID,
        [
            *_cases("labels", 64, "the copy", *_TUNED, "unrelated model"),
            Questioning("the copy", "scores", 1000),
        ],
    ),
}
_SMOKE = Part(
    tasks.fashion,
    _HYBRID,
    [Questioning("tuned 1 epoch", "scores", 64), Questioning("unrelated model", "labels", 64)],
)


def run(bench: Bench) -> None:
    parts = {"hybrid": _SMOKE} if bench.size == "smoke" else PARTS
    seeds = {
        name: bench.seeds[: part.most_seeds if bench.size == "standard" else None]
        for name, part in parts.items()
    }
    with shared(lambda name, seed, out: _scene(bench, parts[name], seed, out)) as scene:

        def measure(name: str, seed: int, case: Questioning) -> Figures:
            return _measure(scene(name, seed), case)

        results = bench.measure_all(
            {
                case.key(name, seed): partial(measure, name, seed, case)
                for name, part in parts.items()
                for seed in seeds[name]
                for case in part.cases
            }
        )
    rows = []
    for name, part in parts.items():
        for case in part.cases if seeds[name] else []:
            outcomes = [results[case.key(name, seed)] for seed in seeds[name]]
            rows.append([name, case.suspect, case.form, case.queries, *_summary(outcomes)])
    header = ["part", "suspect", "answers", "queries", "accuracy", "leakers named", "round found"]
    header += ["lowest score", "median score", "threshold", "innocents accused", "highest innocent score"]
    bench.table("black-box", [*header, "ownership shown", "seconds"], rows)


def _summary(outcomes: list[Figures]) -> list[Any]:
    def total(key: str) -> int:
        return sum(outcome[key] for outcome in outcomes)

    scores = [score for outcome in outcomes for score in outcome["scores"]]
    owned = [outcome["ownership"] <= -6 for outcome in outcomes if outcome["ownership"] is not None]
    return [
        round(100 * fmean(outcome["accuracy"] for outcome in outcomes), 1),
        f"{total('named')}/{len(scores)}" if scores else None,
        f"{total('dated')}/{len(outcomes)}" if scores else None,
        round(min(scores), 1) if scores else None,
        round(median(scores), 1) if scores else None,
        round(max(outcome["threshold"] for outcome in outcomes), 1),
        total("innocents"),
        round(max(outcome["innocent_score"] for outcome in outcomes), 1),
        f"{sum(owned)}/{len(owned)}" if owned else None,
        round(total("seconds") / len(outcomes)),
    ]


def _scene(bench: Bench, part: Part, seed: int, out: Path) -> Aftermath:
    settings = tasks.settings_of(seed, part.task(bench), part.changes)
    assert settings.data
    data = load_dataset(settings.data)
    loot = federate(settings, data, out)
    numbers = {client_name(number): number for number in range(settings.clients.count)}
    with Recorder(loot.run) as run:
        last = [copy.client for copy in run.copies.where(round=settings.rounds)]
        issuer = Issuer(run, run.architecture(), settings.device)
        released = [issuer.issue(client, settings.rounds, "release") for client in last]
    return Aftermath(bench, data, loot, Verifier(loot.run), [numbers[client] for client in last], released)


def _measure(scene: Aftermath, case: Questioning) -> Figures:
    make, size = SUSPECTS[case.suspect]
    state, leaker = make(scene), scene.loot.leaker(scene.last_round[0])
    score = accuracy(leaker.holding(state), scene.data.x_test, scene.data.y_test)
    return {"accuracy": score, **_trace(scene.verifier, state, case, scene.last_round[:size])}


def _trace(verifier: Verifier, state: State, case: Questioning, leakers: list[int]) -> Figures:
    assert verifier.model is not None
    evidence, guilty = verifier.runs[0], set(map(client_name, leakers))
    served = predictor_of(verifier.model, state, evidence.scheme)
    started = time.monotonic()
    verdict = trace_endpoint(lambda images: FORMS[case.form](served(images)), verifier, queries=case.queries)
    return {
        "seconds": time.monotonic() - started,
        "verdict": verdict.verdict,
        "threshold": verdict.threshold,
        "ownership": verdict.ownership_log10_p,
        "named": len(guilty.intersection(verdict.accused)),
        "dated": verdict.round == evidence.latest.round,
        "scores": [client.score for client in verdict.clients if client.name in guilty],
        "innocents": len(set(verdict.accused) - guilty),
        "innocent_score": max(client.score for client in verdict.clients if client.name not in guilty),
    }
