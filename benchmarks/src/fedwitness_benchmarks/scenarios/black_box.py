"""Leakers serve their copies, and the verifier sees only the answers."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from fedwitness.data import Dataset, load_dataset
from fedwitness.data.images import conform
from fedwitness.evidence.recording import Recorder
from fedwitness.models import accuracy
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.server.issuer import Issuer
from fedwitness.simulation.sites import client_name
from fedwitness.tensors import State
from fedwitness.verification.blackbox.local import predictor_of
from fedwitness.verification.blackbox.trace import trace_endpoint
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench, shared
from fedwitness_benchmarks.leaks import Loot, federate

JPEG_QUALITY = 75  # Pillow's default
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


def _resized(images: Tensor) -> Tensor:
    """As by a service that takes pictures twice the size, and shrinks them for its model."""
    height, width = images.shape[2:]
    return conform(conform(images, None, (2 * height, 2 * width), ""), None, (height, width), "")


def _compressed(images: Tensor) -> Tensor:
    def through_jpeg(image: Tensor) -> Tensor:
        file = BytesIO()
        to_pil_image(image).save(file, "JPEG", quality=JPEG_QUALITY)
        return pil_to_tensor(Image.open(file))

    return torch.stack([through_jpeg(image) for image in images])


FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "scores": lambda logits: logits.softmax(1).round(decimals=3),
    "labels": lambda logits: logits.argmax(1),
}
# What a service does to an image before its model sees it.
CHANNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda images: images,
    "resized": _resized,
    "JPEG": _compressed,
    "resized and JPEG": lambda images: _compressed(_resized(images)),
}


@dataclass(frozen=True)
class Questioning:
    suspect: str
    form: str
    queries: int

    channel: str = ""

    def key(self, part: str, seed: int) -> str:
        words = f"{self.suspect} {self.channel}".split()
        return "-".join([part, self.form, str(self.queries), *words, f"seed{seed}"])


# How each suspect is made, and how many clients' copies went into it.
SUSPECTS: dict[str, tuple[Callable[[Aftermath], State], int]] = {
    "the copy": (Aftermath.copy, 1),
    "training copy": (Aftermath.training_copy, 1),
    "tuned 1 epoch": (lambda scene: scene.attacked("fine-tune", epochs=1), 1),
    "tuned 10 epochs": (lambda scene: scene.attacked("fine-tune", epochs=10), 1),
    "8-bit": (lambda scene: scene.attacked("quantise", strength=8), 1),
    "mean of 5": (lambda scene: scene.mean_of(5), 5),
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
    ordinary: bool = False  # the queries are test images that the server did not get


_FASHION: tasks.Table = {"rounds": 12, "clients": {"count": 100, "per_round": 50}, "training": {"lr": 0.02}}
_RESNET: tasks.Table = {
    "rounds": 30,
    "model": {"name": "preresnet-18"},
    "data": {"partition": "iid"},
    "clients": {"per_round": 10},
    "training": {"epochs": 2, "lr": 0.02, "momentum": 0.9, "batch_size": 32},
}
_HYBRID: tasks.Table = {"watermark": {"common_mark": True}}
_TUNED = ("tuned 1 epoch", "tuned 10 epochs")
_INNOCENT = ("unmarked model", "unrelated model")
_SHORT: tasks.Table = {"rounds": 10, "clients": {"count": 100, "per_round": 10}, "data": {"partition": "iid"}}
_TAUGHT: tasks.Table = {"watermark": {"against_distillation": True}}
_ORDINARY = [
    *(Questioning("the copy", "scores", 1000, channel) for channel in CHANNELS),
    *_cases("scores", 1000, "tuned 1 epoch", "unmarked model"),
    Questioning("the copy", "labels", 1000),
]
PARTS = {
    "resnet": Part(
        tasks.cifar10,
        _RESNET,
        [*_cases("scores", 1000, "the copy", "tuned 1 epoch"), Questioning("the copy", "labels", 2000)],
    ),
    "resnet-ordinary": Part(tasks.cifar10, _RESNET, _ORDINARY[::3], ordinary=True),
    "resnet-taught": Part(tasks.cifar10, _RESNET | _TAUGHT, _ORDINARY[::3], ordinary=True),
    "cnn": Part(
        tasks.fashion,
        _FASHION,
        [
            *_cases("labels", 5000, "the copy", *_TUNED, "unmarked model"),
            Questioning("the copy", "scores", 200),
            *_cases("scores", 1000, "the copy", "training copy", "8-bit", "mean of 5", *_TUNED, *_INNOCENT),
        ],
    ),
    "ordinary": Part(tasks.fashion, _SHORT, _ORDINARY, ordinary=True),
    "ordinary-taught": Part(tasks.fashion, _SHORT | _TAUGHT, _ORDINARY, ordinary=True),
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
    if bench.size == "standard" and not torch.cuda.is_available():
        bench.say("The residual networks are left out: they need a GPU, or --size full and hours.")
        parts = {name: part for name, part in parts.items() if not name.startswith("resnet")}
    with shared(lambda name, seed, out: _scene(bench, parts[name], seed, out)) as scene:

        def measure(name: str, seed: int, case: Questioning) -> Figures:
            return _measure(scene(name, seed), case, parts[name].ordinary)

        results = bench.measure_all(
            {
                case.key(name, seed): partial(measure, name, seed, case)
                for name, part in parts.items()
                for seed in bench.seeds
                for case in part.cases
            }
        )
    rows = []
    for name, part in parts.items():
        for case in part.cases:
            outcomes = [results[case.key(name, seed)] for seed in bench.seeds]
            rows.append([name, case.suspect, case.channel, case.form, case.queries, *_summary(outcomes)])
    header = ["part", "suspect", "images", "answers", "queries", "accuracy", "leakers named", "round found"]
    header += ["lowest score", "median score", "threshold", "innocents accused", "highest innocent score"]
    header += ["ownership shown", "seconds", "scores", "verdict", "weakest ownership"]
    bench.table("black-box", header, rows)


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
        " to ".join(dict.fromkeys(f"{end(scores):.1f}" for end in (min, max))) if scores else None,
        " or ".join(sorted({outcome["verdict"] for outcome in outcomes})),
        max(outcome["ownership"] for outcome in outcomes) if owned else None,
    ]


def _scene(bench: Bench, part: Part, seed: int, out: Path) -> Aftermath:
    settings = tasks.settings_of(seed, part.task(bench), part.changes)
    assert settings.data
    data = load_dataset(settings.data)
    served, data = tasks.split_test(data) if part.ordinary else (data, data)
    loot = federate(settings, served, out)
    numbers = {client_name(number): number for number in range(settings.clients.count)}
    with Recorder(loot.run) as run:
        last = [copy.client for copy in run.copies.where(round=settings.rounds)]
        issuer = Issuer(run, run.architecture.build(), settings.device)
        released = [issuer.issue(client, settings.rounds, "release") for client in last]
        for client in sorted(numbers.keys() - set(last)) if part.ordinary else ():
            issuer.issue(client, settings.rounds, "release")
    return Aftermath(bench, data, loot, Verifier(loot.run), [numbers[client] for client in last], released)


def _measure(scene: Aftermath, case: Questioning, ordinary: bool) -> Figures:
    make, size = SUSPECTS[case.suspect]
    state, leaker = make(scene), scene.loot.leaker(scene.last_round[0])
    score = accuracy(leaker.holding(state), scene.data.x_test, scene.data.y_test)
    inputs = scene.data.x_test if ordinary else None
    return {"accuracy": score, **_trace(scene.verifier, state, case, scene.last_round[:size], inputs)}


def _trace(
    verifier: Verifier, state: State, case: Questioning, leakers: list[int], inputs: Tensor | None
) -> Figures:
    assert verifier.model is not None
    evidence, guilty = verifier.runs[0], set(map(client_name, leakers))
    served = predictor_of(verifier.model, state, evidence.scheme)

    def service(images: npt.NDArray[Any]) -> Tensor:
        return FORMS[case.form](served(CHANNELS[case.channel](torch.from_numpy(images)).numpy()))

    started, spent = time.monotonic(), time.process_time()
    verdict = trace_endpoint(service, verifier, queries=case.queries, inputs=inputs)
    return {
        "seconds": time.monotonic() - started,
        "processor_seconds": time.process_time() - spent,
        "verdict": verdict.verdict,
        "threshold": verdict.threshold,
        "ownership": verdict.ownership_log10_p,
        "named": len(guilty.intersection(verdict.accused)),
        "dated": verdict.round == evidence.latest.round,
        "scores": [client.score for client in verdict.clients if client.name in guilty],
        "innocents": len(set(verdict.accused) - guilty),
        "innocent_score": max(client.score for client in verdict.clients if client.name not in guilty),
    }
