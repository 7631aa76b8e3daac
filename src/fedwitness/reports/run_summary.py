"""What a run cost each party, read from its metrics."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, ValidationError

from fedwitness.defences.mean_scores import curves_of, mean_scores
from fedwitness.defences.notices import run_notices
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.evaluations import Evaluation, Scores, evaluations_of
from fedwitness.evidence.run_folder import RunFolder

ACTIVITIES = ("marking", "training", "aggregating", "evaluating", "waiting")
TRAFFIC = ("bytes_sent", "bytes_received")
ACCURACY, ATTACK_SUCCESS = "central/accuracy", "central/attack_success"


class RoundMetrics(BaseModel):
    """One line of a run's metrics."""

    model_config = ConfigDict(allow_inf_nan=False)

    round: NonNegativeInt
    accuracy: float | None
    seconds: NonNegativeFloat
    attack_success: float | None = None
    server: dict[str, NonNegativeFloat] = {}  # empty for a round whose line was rebuilt after a crash
    clients: dict[str, dict[str, NonNegativeFloat]] = {}


@dataclass(frozen=True)
class RunSummary:
    """A run's rounds, costs and warnings."""

    name: str
    settings: dict[str, Any]
    rounds: list[RoundMetrics]
    site_means: dict[int, Scores]  # by round: the clients' marked copies, on their own data
    curves: dict[str, dict[int, float]]  # every metric by round, as `curves_of` names it
    last_evaluation: Evaluation | None
    server: dict[str, float]  # totals of ACTIVITIES and TRAFFIC, and the number of rounds that they cover
    clients: dict[str, dict[str, float]]
    drops: list[Drop]
    warnings: list[str]

    @property
    def accuracy(self) -> float | None:
        """The last round's accuracy, if the server measured one."""
        return self.rounds[-1].accuracy

    @property
    def attack_success(self) -> float | None:
        """How often the last round's model obeys a simulated attack's trigger, if there is one."""
        return self.rounds[-1].attack_success

    @property
    def own_data_accuracy(self) -> dict[int, float]:
        """The clients' mean accuracy on their own data, by round."""
        return {
            n: means["accuracy"]
            for n, means in self.site_means.items()
            if 0 <= means.get("accuracy", -1) <= 1
        }

    @property
    def seconds(self) -> float:
        """The time that all rounds took."""
        return sum(each.seconds for each in self.rounds)

    @property
    def seconds_a_round(self) -> float:
        """The median time of a round."""
        return statistics.median(each.seconds for each in self.rounds)

    def as_json(self) -> dict[str, Any]:
        """The summary, as `report --json` prints it."""
        return {
            "run": self.name,
            "rounds": len(self.rounds),
            "accuracy": self.accuracy,
            "attack_success": self.attack_success,
            "seconds": round(self.seconds, 3),
            "dropped": len(self.drops),
            "warnings": self.warnings,
            "server": self.server,
            "clients": self.clients,
            "evaluations": [{"round": number, "metrics": means} for number, means in self.site_means.items()],
            "metrics": {
                name: [{"round": n, "value": v} for n, v in curve.items()]
                for name, curve in self.curves.items()
            },
        }


def summarise(folder: Path) -> RunSummary:
    """Read a run folder's ledger and metrics into a summary."""
    if (folder / paths.LEDGER).is_file() and not (folder / paths.METRICS).is_file():
        raise InputError(f"{folder} has no {paths.METRICS}. An export leaves it out: use the run folder.")
    run = RunFolder.open(folder)
    rounds = list(_rounds(folder / paths.METRICS))
    if not rounds:
        raise InputError(f"{folder} has not finished a round yet.")
    parts, (evaluations, damage) = defaultdict(list), evaluations_of(run)
    of_sites = {number: each for number, each in evaluations.items() if each.clients}
    for each in rounds:
        for name, costs in each.clients.items():
            parts[name].append(costs)
    success = {each.round: each.attack_success for each in rounds if each.attack_success is not None}
    return RunSummary(
        name=str(folder),
        settings=dict(_flat(run.start.settings)),
        rounds=rounds,
        site_means={number: mean_scores(run, each) for number, each in of_sites.items()},
        curves=curves_of(run, evaluations) | ({ATTACK_SUCCESS: success} if success else {}),
        last_evaluation=of_sites[max(of_sites)] if of_sites else None,
        server=_total([each.server for each in rounds if each.server]),
        clients={name: _total(costs) for name, costs in parts.items()},
        drops=list(run.of_kind(Drop)),
        warnings=run_notices(run) + damage,
    )


def _rounds(path: Path) -> Iterator[RoundMetrics]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                yield RoundMetrics.model_validate_json(line)
        except ValidationError:
            if number < len(lines):  # a running server may not have finished the last
                raise InputError(f"Line {number} of {path} is damaged.") from None


def _total(rounds: list[dict[str, float]]) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for costs in rounds:
        sums.update(costs)
    seconds = {name: round(sums[name], 4) for name in ACTIVITIES}
    return {"rounds": len(rounds), **seconds, **{name: int(sums[name]) for name in TRAFFIC}}


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
