"""A sweep's metrics, as means and standard errors over its seeds."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedwitness.evidence.groups import run_folders
from fedwitness.evidence.sweeps import Choice, Plan, Trial, shown
from fedwitness.reports.run_summary import ACCURACY, ATTACK_SUCCESS, summarise
from fedwitness.reports.units import NOTHING

SHARES = {ACCURACY: "accuracy", ATTACK_SUCCESS: "attack success"}  # shown first, as percentages
MOST_COLUMNS = 6  # of metrics; the JSON has all
LARGEST = 1e100  # a client's figure may be near the largest float, where sums overflow

Curves = dict[str, dict[int, float]]


@dataclass(frozen=True)
class Estimate:
    """The mean of some runs' values, and its standard error, which one run alone does not give."""

    mean: float
    standard_error: float | None
    runs: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        values = [max(-LARGEST, min(LARGEST, each)) for each in values]
        error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        return cls(statistics.fmean(values), error, len(values))

    def text(self, as_share: bool) -> str:
        mean = f"{self.mean:.1%}" if as_share else f"{self.mean:.4g}"
        if (error := self.standard_error) is None:
            return mean
        return f"{mean} ± {100 * error:.1f}" if as_share else f"{mean} ± {error:.2g}"


@dataclass(frozen=True)
class Row:
    """One choice of settings, with the curves of each of its finished runs."""

    choice: Choice
    trials: list[Trial]
    curves: list[Curves]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.curves for name in run))

    def last_values(self, metric: str) -> list[float]:
        """Each finished run's last value of the metric."""
        return [run[metric][max(run[metric])] for run in self.curves if metric in run]

    def curve(self, metric: str) -> dict[int, Estimate]:
        return {number: Estimate.of(values) for number, values in _by_round(self.curves, metric).items()}


@dataclass(frozen=True)
class SweepSummary:
    """A sweep, with a row for each choice of settings."""

    folder: Path
    rows: list[Row]

    @property
    def metrics(self) -> list[str]:
        names = dict.fromkeys(name for row in self.rows for name in row.metrics)
        return list(dict.fromkeys([*(name for name in SHARES if name in names), *names]))

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the sweep's table: each metric at the end of the finished runs."""
        metrics, lines = self.metrics[:MOST_COLUMNS], []
        for row in self.rows:
            count = f"{len(row.curves)}" + f" of {len(row.trials)}" * (len(row.curves) < len(row.trials))
            cells = (
                Estimate.of(values).text(name in SHARES) if (values := row.last_values(name)) else NOTHING
                for name in metrics
            )
            lines.append([*map(shown, row.choice.values()), count, *cells])
        return [*self.rows[0].choice, "runs", *(SHARES.get(name, name) for name in metrics)], lines

    def as_json(self) -> dict[str, Any]:
        """The summary, as `report --json` prints it."""
        return {"sweep": str(self.folder), "rows": [self._described(row) for row in self.rows]}

    def _described(self, row: Row) -> dict[str, Any]:
        runs = [
            {
                "run": str(self.folder / each.folder),
                **each.model_dump(include={"seed", "finished", "problem"}),
            }
            for each in row.trials
        ]
        metrics = {
            name: {
                **vars(Estimate.of(row.last_values(name))),
                "values": row.last_values(name),
                "curve": [{"round": number, **vars(each)} for number, each in row.curve(name).items()],
            }
            for name in row.metrics
        }
        return {"settings": row.choice, "runs": runs, "metrics": metrics}


def summarise_sweep(folder: Path) -> SweepSummary:
    """Read a sweep's finished runs. One that is unfinished, or that stopped, counts in no mean."""
    alike = defaultdict[str, list[Trial]](list)
    for trial in Plan.read(folder).trials:
        alike[json.dumps(trial.choice)].append(trial)
    rows = [
        Row(trials[0].choice, trials, [_curves(folder, each) for each in trials if each.finished])
        for trials in alike.values()
    ]
    return SweepSummary(folder, rows)


def _curves(sweep: Path, trial: Trial) -> Curves:
    """A run's metrics up to the rounds that the sweep asked for. Of several groups, their mean."""
    groups, curves = [summarise(each).curves for each in run_folders(sweep / trial.folder)], Curves()
    for name in dict.fromkeys(name for each in groups for name in each):
        for number, values in _by_round(groups, name).items():
            if number <= (trial.rounds or number):
                curves.setdefault(name, {})[number] = Estimate.of(values).mean
    return curves


def _by_round(runs: Sequence[Curves], metric: str) -> dict[int, list[float]]:
    values = defaultdict[int, list[float]](list)
    for run in runs:
        for number, value in run.get(metric, {}).items():
            values[number].append(value)
    return dict(sorted(values.items()))
