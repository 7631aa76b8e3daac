"""Finding the round whose model is best by one of the run's metrics."""

import math
import re
from dataclasses import dataclass
from typing import Literal, get_args

from fedwitness.defences.mean_scores import curves_of
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Choice
from fedwitness.evidence.evaluations import evaluations_of
from fedwitness.evidence.run_record import RunRecord
from fedwitness.phrases import listed

Direction = Literal["highest", "lowest"]

# For a name without its source, the most trusted first. Training metrics are of the clients' own models.
SOURCES = ("central", "evaluate", "sites")
WORDS: dict[Direction, set[str]] = {
    "highest": {"accuracy", "acc", "auc", "auroc", "auprc", "f1", "dice", "iou", "miou", "map", "bleu", "r2"},
    "lowest": {"loss", "error", "mse", "rmse", "mae", "nll", "perplexity", "ppl", "wer", "cer"},
}
# Any other word could turn a metric round, as in "neg_loss" or "accuracy_gap".
NEUTRAL = {"val", "valid", "validation", "test", "eval", "train", "mean", "avg", "global", "top", "score"}
NAMES_SHOWN = 20


@dataclass(frozen=True)
class Best:
    """The best round, and what made it so."""

    round: int
    metric: str
    direction: Direction
    value: float
    rounds: int  # that have the metric
    choice: Choice | None  # for the ledger, where clients' replies had a say

    def __str__(self) -> str:
        value = f"{self.value:.4g}, the {self.direction} in {self.rounds} rounds"
        return f"Round {self.round} is the best: its {self.metric} is {value}."


def best_round(run: RunRecord, metric: str | None = None, direction: Direction | None = None) -> Best:
    """Find the best round, and of equals the latest. Raises InputError where that would take a guess."""
    if direction not in (None, *get_args(Direction)):
        raise InputError(f'The direction is "highest" or "lowest", not {direction!r:.40}.')
    evaluations, damage = evaluations_of(run)
    if damage:
        raise InputError(f"{damage[0]} So the best round is not known: give its number.")
    curves = curves_of(run, evaluations)
    name = _named(metric, list(curves))
    curve, direction = curves[name], direction or _direction_of(name)
    sign = 1 if direction == "highest" else -1
    number = max(curve, key=lambda each: (sign * curve[each], each))
    choice = None
    if not name.startswith("central/") and len(curve) > 1:
        until = max(evaluations[each].entries or len(run.entries) for each in curve)
        choice = Choice(round=number, metric=name, bits=math.ceil(math.log2(len(curve))), until=until)
    return Best(number, name, direction, curve[number], len(curve), choice)


def _named(metric: str | None, names: list[str]) -> str:
    if not names:
        raise InputError("The run has recorded no metric, so no round is best. Give --round a number.")
    if metric is None:
        plain = {name.partition("/")[2] for name in names if name.partition("/")[0] in SOURCES}
        if len(plain) != 1 and "accuracy" not in plain:
            raise InputError(f"Say which metric counts, with --metric. The run has {_listed(names)}.")
        metric = plain.pop() if len(plain) == 1 else "accuracy"
    for name in (metric, *(f"{source}/{metric}" for source in SOURCES)):
        if name in names:
            return name
    raise InputError(f"The run has no metric {metric!r:.80}. It has {_listed(names)}.")


def _direction_of(name: str) -> Direction:
    words = {word for word in re.split(r"[\W_]+", name.partition("/")[2].lower()) if not word.isdigit()}
    for direction, known in WORDS.items():
        if words & known and words <= known | NEUTRAL:
            return direction
    raise InputError(f"Say whether the best {name!r} is the highest or the lowest, with --direction.")


def _listed(names: list[str]) -> str:
    return listed(map(repr, names), NAMES_SHOWN)
