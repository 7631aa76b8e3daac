"""Runs of several methods on one task, side by side with the paper's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import write_tensors
from fedwitness.simulation.simulate import simulate
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import Survey, innocents_accused, points_lost, survey, traced
from fedwitness_benchmarks.tasks import PLAIN_FEDAVG, Table, merged, settings_of

COLUMNS = [
    "accuracy",
    "points lost",
    "by mean copy",
    "by worst copy",
    "WSR released",
    "WSR",
    "gap",
    "TAcc",
    "traced",
    "innocents accused",
]


# Clients of three classes, or of a few images, need hundreds of rounds to learn what one client does here.
IN_ONE_PLACE: Table = {
    "rounds": 1,
    "data": {"partition": "iid"},
    "clients": {"count": 1, "per_round": None},
    "training": {"epochs": 6, "optimizer": "adam", "lr": 0.001, "batch_size": 64},
}


def from_learnt_model(bench: Bench, task: Table) -> Table:
    """`task`, starting from a model that was trained on its data in one place."""
    weights = bench.out / "learnt.safetensors"

    def learn() -> float | None:
        with TemporaryDirectory() as temporary:
            run = Evidence.open(
                simulate(settings_of(0, task, PLAIN_FEDAVG, IN_ONE_PLACE), Path(temporary, "run"))
            )
            write_tensors(weights, run.weights(run.latest.model))
            return run.latest.accuracy

    replace(bench, only=()).measure("learnt", learn)
    return merged(task, {"model": {"weights": weights}})


def survey_all(
    bench: Bench, runs: Mapping[str, Table], leakers: int, **options: Any
) -> dict[str, list[Survey]]:
    """Each named run, once for each seed."""
    results = bench.measure_all(
        {
            f"{name}-seed{seed}": partial(survey, settings_of(seed, table), leakers, **options)
            for seed in bench.seeds
            for name, table in runs.items()
        }
    )
    return {name: [results[f"{name}-seed{seed}"] for seed in bench.seeds] for name in runs}


def measured(marked: Sequence[Survey], unmarked: Sequence[Survey]) -> list[Any]:
    """COLUMNS, as means over seeds. As in the paper, WSR, gap and TAcc are taken after local training."""
    # Accuracy swings from round to round where clients differ, so runs are compared by their last fifth.
    last = max(3, len(marked[0]["curve"]) // 5)
    losses = [points_lost(*pair, last) for pair in zip(marked, unmarked, strict=True)]
    return [
        round(100 * fmean(fmean(each["curve"][-last:]) for each in marked), 2),
        *(round(fmean(column), 2) for column in zip(*losses, strict=True)),
        fmean(each["delivered"]["wsr"] for each in marked),
        *(fmean(each["trained"][name] for each in marked) for name in ("wsr", "gap", "accuracy")),
        traced(marked, "trained"),
        innocents_accused(marked),
    ]


def published(accuracy: float, lost: float, wsr: float, gap: float) -> list[Any]:
    """COLUMNS for a row of the paper, whose TAcc with the decoder is always 1."""
    return [accuracy, lost, None, None, None, wsr, gap, 1.0, None, None]
