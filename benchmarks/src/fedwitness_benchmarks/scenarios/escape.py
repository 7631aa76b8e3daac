"""The price of escape: the accuracy that a leaker gives up before its training copy is traced no more."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from fedwitness.data import Dataset, load_dataset, partition
from fedwitness.evidence.entries import Disclosure
from fedwitness.evidence.reading import Evidence
from fedwitness.models import build_model
from fedwitness.settings import Settings
from fedwitness.tensors import state_of
from fedwitness.verification.trace import Verifier
from fedwitness_benchmarks import own_tasks, tasks
from fedwitness_benchmarks.cheating import HONEST, LEAKER, Outcome, Task, federate, tricks
from fedwitness_benchmarks.harness import Bench, shared
from fedwitness_benchmarks.washes import AFTER_CHEATING, DISTILLED, WASHES, Kit, Wash

HOPELESS = 10.0  # points: a wash that costs more is traced only at its mildest strength
# BatchNorm's usual 0.1 would leave ImageNet's statistics in place for most of a short run.
STATISTICS_MOMENTUM = 0.5

Figures = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    data: str | None  # its name in the data folder, unless the table names it
    table: tasks.Table
    clients: Sequence[int] = (4, 10, 40)
    compared: Sequence[int] = (4, 10, 40)  # the federations that are also trained with plain FedAvg
    cheated: Sequence[int] = (4, 10, 40)  # and those that are also trained with each trick
    steps: int = 200  # of each wash that trains
    scored: int = 5  # last rounds, whose accuracies are averaged
    washes: Sequence[Wash] = field(default_factory=lambda: [*WASHES, DISTILLED])


def _fashion(model: str, rounds: int, **data: int) -> Subject:
    table = {"model": {"name": model}, "data": data | {"partition": "dirichlet"}, "training": {"lr": 0.02}}
    return Subject("fashion-mnist", table | {"rounds": rounds})


def _resnet(rounds: int, **data: int) -> Subject:
    training = {"optimizer": "adam", "lr": 3e-3, "batch_size": 25}
    return Subject("cifar10", {"rounds": rounds, "data": data, "training": training})


_FEW = {"train_limit": 10_000, "test_limit": 5000}
# Every second strength saves one trace in four.
_COARSE = [
    replace(w, strengths=w.strengths[:-1:2]) if len(w.strengths) > 8 else w for w in (*WASHES, DISTILLED)
]
_SMOKE = {"name": "fashion-mnist-sample", "size": 8, "train_limit": 240, "test_limit": 100}
SIZES = {
    "smoke": {
        "mlp": Subject(
            None,
            {"rounds": 3, "model": {"name": "mlp"}, "data": _SMOKE, "training": {"lr": 0.05}},
            clients=[3],
            compared=[3],
            cheated=[3],
            steps=2,
            scored=2,
            washes=[replace(wash, strengths=wash.strengths[:1]) for wash in (*WASHES[:1], DISTILLED)],
        )
    },
    "standard": {
        "mlp": _fashion("mlp", 20, size=14, **_FEW),
        "cnn": _fashion("small-cnn", 20, size=12, **_FEW),
        "resnet": replace(
            _resnet(4, train_limit=2000, test_limit=1000),
            compared=[10],
            cheated=[],
            steps=20,
            scored=2,
            washes=_COARSE,
        ),
    },
    "full": {"mlp": _fashion("mlp", 50), "cnn": _fashion("small-cnn", 50), "resnet": _resnet(20)},
}


@dataclass(frozen=True)
class Case:
    """A finished federation, and the round whose copy is leaked."""

    task: Task
    run: Path
    outcome: Outcome
    leaked: int
    steps: int

    @cached_property
    def kit(self) -> Kit:
        return Kit(
            self.task.leaker, state_of(self.task.model), self.outcome.copies[: self.leaked], self.steps
        )

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self.run)

    @cached_property
    def accuracy(self) -> float:
        return self.task.accuracy(self.kit.copy)

    def facts(self) -> Figures:
        rounds = Evidence.open(self.run).of_kind(Disclosure)
        mu = next(each.mu[LEAKER] for each in rounds if each.round == self.leaked)
        return {"copy": self.accuracy, "mu": mu, "examples": len(self.task.leaker.y)}

    def trials(self, wash: Wash) -> Figures:
        """Bisects for the mildest strength at which the verdict goes, or the model is not worth leaking."""
        tried = []

        def is_past(strength: float) -> bool:
            state = wash.make(self.kit, strength)
            trial: Figures = {"strength": strength, "accuracy": self.task.accuracy(state)}
            is_finite = all(each.isfinite().all() for each in state.values())
            if is_finite and (self.accuracy - trial["accuracy"] <= HOPELESS or strength == wash.strengths[0]):
                verdict = self.verifier.trace(state)
                own = next(each for each in verdict.clients if each.name == LEAKER)
                trial |= {"accused": verdict.accused, "score": own.score, "basis": own.basis}
            tried.append(trial)
            return LEAKER not in trial.get("accused", [])

        bisect_left(wash.strengths, True, key=is_past)
        return self.facts() | {"trials": tried}


def run(bench: Bench) -> None:
    """The washes and tricks take the first seed. The comparison with plain FedAvg takes them all."""
    subjects, first = SIZES[bench.size], bench.seeds[0]
    columns = {f"{name}-{count}": (each, count) for name, each in subjects.items() for count in each.clients}
    compared = {column: each for column, (each, count) in columns.items() if count in each.compared}
    cheated = [column for column, (each, count) in columns.items() if count in each.cheated]

    def build(name: str, seed: int, out: Path) -> Case:
        column, _, trick = name.partition("+")
        subject, task = columns[column][0], _task(bench, *columns[column], seed)
        cheats, leaked = tricks(task.rounds)[trick] if trick else (HONEST, task.rounds)
        outcome = federate(task, out, cheats, 0 if trick else subject.scored)
        return Case(task, out, outcome, leaked, subject.steps)

    with shared(build) as case_of:

        def marked(column: str, seed: int) -> list[float]:
            return case_of(column, seed).outcome.accuracies

        def plain(column: str, seed: int) -> list[float]:
            return federate(
                _task(bench, *columns[column], seed), None, scored=compared[column].scored
            ).accuracies

        def alone(column: str) -> Figures:
            case = case_of(column, first)
            return case.facts() | {"alone": case.task.accuracy(case.kit.alone())}

        def washed(name: str, wash: Wash) -> Figures:
            return case_of(name, first).trials(wash)

        jobs: dict[str, Callable[[], Any]] = {}
        for column, (subject, _) in columns.items():
            jobs[_key(column, first, "alone")] = partial(alone, column)
            jobs |= {_key(column, first, w.label): partial(washed, column, w) for w in subject.washes}
            for seed in bench.seeds if column in compared else ():
                jobs[_key(column, seed, "marked")] = partial(marked, column, seed)
                jobs[_key(column, seed, "plain")] = partial(plain, column, seed)
            for trick in tricks(subject.table["rounds"]) if column in cheated else ():
                jobs[_key(column, first, trick)] = partial(washed, f"{column}+{trick}", AFTER_CHEATING)
        results = bench.measure_all(jobs)

    def result(column: str, what: str, seed: int = first) -> Any:
        return results[_key(column, seed, what)]

    some = next(iter(subjects.values()))
    honest = [result(column, "alone") for column in columns]
    bench.table(
        "escape",
        ["wash", *columns],
        [
            ["leaker's examples", *(each["examples"] for each in honest)],
            ["mu", *(round(each["mu"], 1) for each in honest)],
            ["accuracy of the copy", *(round(each["copy"], 1) for each in honest)],
            ["training alone", *(round(each["copy"] - each["alone"], 1) for each in honest)],
            *([w.label, *(price(result(column, w.label)) for column in columns)] for w in some.washes),
        ],
    )
    rows = [AFTER_CHEATING.label] * (AFTER_CHEATING in some.washes) + [*tricks(some.table["rounds"])]
    bench.table(
        "tricks",
        ["trick", *(f"{column}: {what}" for column in cheated for what in ("mu", "price"))],
        [
            [trick, *(cell for c in cheated for cell in _cheated(result(c, trick), result(c, "alone")))]
            for trick in rows
        ],
    )
    bench.table(
        "accuracy",
        ["federation", "plain FedAvg", "last rounds", "by seed", "last round"],
        [
            [
                column,
                *_paired([(result(column, "plain", s), result(column, "marked", s)) for s in bench.seeds]),
            ]
            for column in compared
        ],
    )
    traces = [t for each in results.values() if "trials" in each for t in each["trials"] if "accused" in t]
    innocents = sum(len(set(each["accused"]) - {LEAKER}) for each in traces)
    bench.table("traces", ["traces", "innocents accused"], [[len(traces), innocents]])


def price(found: Figures, honest: float | None = None) -> float | str:
    """The points that the cheapest escape lost against the `honest` accuracy, by default the copy's own."""
    untraced = [each["accuracy"] for each in found["trials"] if LEAKER not in each.get("accused", [LEAKER])]
    return round((found["copy"] if honest is None else honest) - max(untraced), 1) if untraced else "none"


def _cheated(found: Figures, honest: Figures) -> list[Any]:
    return [round(found["mu"], 1), price(found, honest["copy"])]


def _paired(pairs: Sequence[tuple[list[float], list[float]]]) -> list[Any]:
    """Plain FedAvg's accuracy, and what the marked federation of the same seed has more."""
    gains = [fmean(marked) - fmean(plain) for plain, marked in pairs]
    return [
        round(fmean(fmean(plain) for plain, _ in pairs), 2),
        round(fmean(gains), 2),
        " ".join(f"{gain:+.2f}" for gain in gains),
        round(fmean(marked[-1] - plain[-1] for plain, marked in pairs), 2),
    ]


def _key(column: str, seed: int, what: str) -> str:
    return f"{column}-seed{seed}-{re.sub('[^a-z]+', '-', what)}"


def _task(bench: Bench, subject: Subject, clients: int, seed: int) -> Task:
    source = {"data": {"path": bench.data(subject.data)}} if subject.data else {}
    settings = tasks.settings_of(seed, subject.table, source)
    assert settings.data
    data = load_dataset(settings.data)
    shares = [
        replace(data, x_train=data.x_train[rows], y_train=data.y_train[rows])
        for rows in partition(data, settings.data, clients, seed)
    ]
    return Task(_model(settings, data), data, shares, settings.training, settings.rounds, seed)


def _model(settings: Settings, data: Dataset) -> nn.Module:
    """The built-in model that the settings name, or else the pretrained ResNet."""
    if settings.model.name:
        return build_model(settings.model, data.input_shape, data.classes, settings.seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = own_tasks.pretrained_resnet(data, scale=0.01).model  # the app's own shares are not used
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = STATISTICS_MOMENTUM
    return model
