"""Leakers teach other networks with their released copies. What does it cost to trace those students?"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedwitness.data import Dataset, as_inputs, load_dataset
from fedwitness.evidence.anchors import anchors_of, ordinary_inputs
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.recording import Recorder
from fedwitness.models import accuracy
from fedwitness.models.evaluation import device_of, on_device_of
from fedwitness.research.attacks.removal.catalogue import apply_attack
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.issuer import Issuer
from fedwitness.settings import Settings
from fedwitness.settings.task import TrainingSettings
from fedwitness.settings.watermark import WatermarkSettings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import State
from fedwitness.verification.blackbox.students import students_source
from fedwitness.verification.blackbox.trace import tests_of
from fedwitness.verification.references import References
from fedwitness.verification.search import Search
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.trace import Verifier
from fedwitness.verification.verdict import Findings, SuspectInfo
from fedwitness.watermark.code.distillation import Sample, sample_of
from fedwitness.watermark.marker import Marker
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench, shared
from fedwitness_benchmarks.students import ARCHITECTURES, taught
from fedwitness_benchmarks.survey import sites_of

Figures = dict[str, Any]

DEFAULT = WatermarkSettings().distillation_strength
ON_THE_CURVE, FOR_LABELS = (0.001, 0.0025, 0.01), (0.03, 0.06)
STRENGTHS = sorted((DEFAULT, *ON_THE_CURVE, *FOR_LABELS))
FEDERATION: tasks.Table = {
    "rounds": 15,
    "clients": {"count": 100, "per_round": 10},
    "training": {"lr": 0.03, "batch_size": 16},
}


@dataclass(frozen=True)
class Extent:
    data: tuple[str, ...]
    leakers: int = 10
    on_the_curve: int = 2  # students of each architecture, at the other strengths
    images: int = 10_000  # that a student is taught on
    steps: int = 1000
    queries: int = 4000


SIZES = {
    "smoke": Extent(("sample",), leakers=1, on_the_curve=0, images=240, steps=20, queries=200),
    "standard": Extent(("fashion-mnist", "mnist")),
    "full": Extent(("fashion-mnist", "mnist", "cifar10"), on_the_curve=10, steps=4000),
}


@dataclass(frozen=True)
class Lesson:
    architecture: str
    form: str  # what the student is told: "probabilities" or "labels"
    strength: float


@dataclass(frozen=True)
class Scene:
    settings: Settings
    data: Dataset  # its test split is what the server did not get, for the auditor and for the cost
    size: Extent
    verifier: Verifier
    copies: list[State]
    _markers: dict[float, Marker] = field(default_factory=dict)
    _taught_on: dict[int, Sample] = field(default_factory=dict)
    _heads: dict[tuple[int, float], Tensor] = field(default_factory=dict)  # less those of `copies`

    @property
    def model(self) -> nn.Module:
        assert self.verifier.model is not None
        return self.verifier.model

    def sample(self, state: State, images: Tensor) -> Sample:
        scheme = self.verifier.runs[0].scheme
        return sample_of(scheme, self.model, on_device_of(self.model, state), as_inputs(images))

    def taught_on(self, leaker: int) -> Sample:
        """The leaker's copy on the images that all its students learn from."""
        if leaker not in self._taught_on:
            self._taught_on[leaker] = self.sample(self.copies[leaker], self.data.x_train[: self.size.images])
        return self._taught_on[leaker]

    def scores(self, leaker: int, sample: Sample, strength: float) -> Tensor:
        """Of the leaker's copy, had the code this strength. Only the head changes, so one run serves all."""
        evidence = self.verifier.runs[0]
        if (leaker, strength) not in self._heads:
            (copy,) = evidence.copies.where(client=client_name(leaker), stage="release")
            row, name = (
                evidence.clients[copy.client].row,
                evidence.scheme.layout.weight(evidence.scheme.layout.head),
            )
            other = self._marker(strength).mark(id_of(copy), row, len(evidence.clients))
            self._heads[leaker, strength] = other[name] - self.copies[leaker][name]
        return sample.scores + sample.features @ self._heads[leaker, strength].T

    def verdict(self, leaker: int, suspect: nn.Module) -> Figures:
        """As `trace_endpoint` gives it, without the search for the other code that follows a failure."""
        evidence, inputs = self.verifier.runs[0], as_inputs(self.data.x_test[: self.size.queries])
        with torch.no_grad():
            logits = torch.cat([suspect(batch.to(device_of(suspect))) for batch in inputs.split(250)])
        answers = logits.softmax(1).round(decimals=3).double().cpu()
        exposure, tests = Exposure(evidence), tests_of(evidence, given_inputs=True)
        search = Search(exposure, tests, self.verifier.threshold(tests, 1))
        search.scan(students_source(evidence, References(evidence), exposure, self.model, inputs, answers)[0])
        found = Findings(evidence, search.scores, tests, True)
        verdict, name = self.verifier.conclude([found], SuspectInfo("a student"), 1, []), client_name(leaker)
        return {
            "accuracy": accuracy(suspect, self.data.x_test, self.data.y_test),
            "traced": name in verdict.accused,
            "innocents": len(set(verdict.accused) - {name}),
            "score": next(each.score for each in verdict.clients if each.name == name),
            "innocent_score": max(each.score for each in verdict.clients if each.name != name),
            "threshold": verdict.threshold,
        }

    @cached_property
    def unmarked(self) -> State:
        return self.verifier.runs[0].weights(self.verifier.runs[0].latest.model)

    def _marker(self, strength: float) -> Marker:
        """The run's last one, but for the strength. At 0, it leaves the code out."""
        if strength not in self._markers:
            evidence = self.verifier.runs[0]
            inputs = ordinary_inputs(evidence)
            assert inputs is not None
            self._markers[strength] = Marker(
                evidence.scheme,
                self.model,
                self.unmarked,
                anchors_of(evidence, self.model),
                budget=self.settings.watermark.budget,
                previous=evidence.weights(evidence.latest.model - 1),
                against_distillation=(inputs, strength) if strength else None,
            )
        return self._markers[strength]


def run(bench: Bench) -> None:
    """Each seed is a federation of its own, and the leakers are dealt out among them."""
    size, seeds = SIZES[bench.size], bench.seeds
    lessons = _lessons(size)

    def key(data: str, seed: int, *parts: object) -> str:
        return "-".join(map(str, (data, f"seed{seed}", *parts)))

    with shared(partial(_scene, bench)) as scene:

        def on(data: str, seed: int, measure: Callable[..., Figures], *arguments: object) -> Figures:
            return measure(scene(data, seed), *arguments)

        jobs: dict[str, Callable[[], Figures]] = {}
        for data, (at, seed) in product(size.data, enumerate(seeds)):
            jobs[key(data, seed, "cost")] = partial(on, data, seed, _costs)
            for lesson, count in lessons.items():
                for leaker in range(at, count, len(seeds)):
                    name = key(data, seed, *astuple(lesson), leaker)
                    jobs[name] = partial(on, data, seed, _student, lesson, leaker)
            jobs[key(data, seed, "wash")] = partial(
                on, data, seed, _washes, range(at, size.leakers, len(seeds))
            )
        results = bench.measure_all(jobs)
    students, washes, costs = [], [], list[Figures]()
    for data in size.data:
        costs += [{"data": data, "seed": seed} | results[key(data, seed, "cost")] for seed in seeds]
        for lesson, count in sorted(lessons.items(), key=lambda each: (each[0].form, each[0].strength)):
            found = [results[key(data, seeds[n % len(seeds)], *astuple(lesson), n)] for n in range(count)]
            lost = round(fmean(each[str(lesson.strength)] for each in costs[-len(seeds) :]), 2)
            students.append([data, *astuple(lesson), lost, *_summary(found)])
        found = [leak for seed in seeds for leak in results[key(data, seed, "wash")]["leaks"]]
        washes.append([data, sum(each["by_weights"] for each in found), *_summary(found)])
    summary = ["accuracy", "traced", "mean score", "lowest score", "threshold", "innocents", "their highest"]
    bench.table("students", ["data", "student", "taught", "strength", "points lost", *summary], students)
    bench.table("costs", list(costs[0]), [list(each.values()) for each in costs])
    bench.table("wash", ["data", "traced by weights", *summary], washes)
    bench.plot("curve", _curve(size.data, students))


def _lessons(size: Extent) -> dict[Lesson, int]:
    """How many students get each."""
    if not size.on_the_curve:
        return {Lesson(name, "probabilities", DEFAULT): size.leakers for name in ARCHITECTURES}
    plan = [("probabilities", (DEFAULT,), size.leakers), ("labels", FOR_LABELS, size.on_the_curve)]
    plan.append(("probabilities", ON_THE_CURVE, size.on_the_curve))
    return {
        Lesson(name, form, strength): count
        for form, strengths, count in plan
        for strength, name in product(strengths, ARCHITECTURES)
    }


def _summary(outcomes: list[Figures]) -> list[Any]:
    return [
        round(100 * fmean(each["accuracy"] for each in outcomes), 1),
        f"{sum(each['traced'] for each in outcomes)}/{len(outcomes)}",
        round(fmean(each["score"] for each in outcomes), 1),
        round(min(each["score"] for each in outcomes), 1),
        round(max(each["threshold"] for each in outcomes), 1),
        sum(each["innocents"] for each in outcomes),
        round(max(each["innocent_score"] for each in outcomes), 1),
    ]


def _scene(bench: Bench, name: str, seed: int, out: Path) -> Scene:
    size = SIZES[bench.size]
    if bench.size == "smoke":
        task = tasks.merged(tasks.fashion(bench), {"data": {"test_limit": 800}})
    else:
        task = tasks.merged(FEDERATION, {"data": {"path": bench.data(name)}})
    settings = tasks.settings_of(seed, task, {"watermark": {"against_distillation": True}})
    served, rest = tasks.split_test(load_dataset(data_settings(settings)))
    simulate(settings, out, dataset=served)
    with Recorder(out) as recorder:
        issuer = Issuer(recorder, recorder.architecture.build(), settings.device)
        copies = [
            issuer.issue(client_name(n), settings.rounds, "release") for n in range(settings.clients.count)
        ]
    return Scene(settings, rest, size, Verifier(out), copies[: size.leakers])


def _costs(scene: Scene) -> Figures:
    """Points of accuracy that the code costs the mean copy, by strength, on top of the other marks."""
    data, leakers = scene.data, range(len(scene.copies))
    samples = [scene.sample(copy, data.x_test) for copy in scene.copies]

    def correct(scores: Tensor) -> float:
        return 100 * float((scores.argmax(1) == data.y_test).float().mean())

    def mean_copy(strength: float) -> float:
        return fmean(correct(scene.scores(leaker, samples[leaker], strength)) for leaker in leakers)

    without = mean_copy(0.0)
    return {
        "unmarked accuracy": round(correct(scene.sample(scene.unmarked, data.x_test).scores), 2),
        "with the other marks": round(without, 2),
        **{str(strength): round(without - mean_copy(strength), 2) for strength in STRENGTHS},
    }


def _student(scene: Scene, lesson: Lesson, leaker: int) -> Figures:
    images = scene.data.x_train[: scene.size.images]
    scores = scene.scores(leaker, scene.taught_on(leaker), lesson.strength)
    answers = one_hot(scores.argmax(1), scores.shape[1]) if lesson.form == "labels" else scores.softmax(1)
    student = taught(
        lesson.architecture, images.to(device_of(scene.model)), answers, scene.size.steps, leaker
    )
    return scene.verdict(leaker, student)


def _washes(scene: Scene, leakers: range) -> Figures:
    """Each leaker projects its copy on 95% of its data, and then trains it."""
    leaks = []
    for index, site in zip(leakers, sites_of(scene.settings, scene.data, leakers), strict=True):
        x, y = (each.to(device_of(scene.model)) for each in (site.data.x_train, site.data.y_train))
        leaker = Leaker(scene.model, x, y, TrainingSettings(), index)
        washed = apply_attack("project", leaker, [scene.copies[index]], strength=0.95, epochs=10)
        by_weights = site.name in scene.verifier.trace(washed).accused
        leaks.append({"by_weights": by_weights, **scene.verdict(index, leaker.holding(washed))})
    return {"leaks": leaks}


def _curve(names: tuple[str, ...], rows: list[list[Any]]) -> Figure:
    figure = Figure(figsize=(4.2 * len(names), 3), layout="constrained")
    for axes, data in zip(figure.subplots(1, len(names), squeeze=False, sharey=True)[0], names, strict=True):
        for colour, architecture in enumerate(ARCHITECTURES):
            for form, line in (("probabilities", "o-"), ("labels", "s:")):
                own = [row for row in rows if row[:3] == [data, architecture, form]]
                label = f"{architecture}, taught {form}"
                axes.plot([r[4] for r in own], [r[7] for r in own], f"C{colour}{line}", label=label, ms=3)
        axes.axhline(rows[0][9], color="grey", linewidth=0.8)
        axes.set(title=data, xlabel="points of accuracy that the code costs a copy", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean score (the line accuses)")
    figure.axes[-1].legend(fontsize=7, frameon=False, loc="lower right")
    return figure
