"""What every kind of certificate says."""

import math
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from pydantic import JsonValue

CURVE_POINTS = 100  # enough for a smooth plot, and keeps the JSON small
LevelName = Literal["feature", "sample", "agent"]
LEVEL_NAMES: tuple[LevelName, ...] = ("feature", "sample", "agent")
POISON_RATIOS = np.arange(1001) / 1000  # the ratios that are tried; a result is rounded down to one


@dataclass(frozen=True)
class Level:
    """One measure of an attack, with the others as the threat gives them."""

    name: LevelName
    unit: str
    tolerated: np.ndarray  # for each example, the most at which it is certified; NaN for none
    asked: float

    @classmethod
    def within(
        cls,
        name: LevelName,
        unit: str,
        asked: float,
        sizes: np.ndarray,
        costs: np.ndarray,
        budgets: np.ndarray,
    ) -> Self:
        """Give each example the largest of the rising `sizes` that costs less than its budget."""
        affordable = np.searchsorted(np.maximum.accumulate(costs), np.nan_to_num(budgets), side="left")
        return cls(name, unit, np.where(affordable > 0, sizes[affordable - 1], np.nan), asked)

    def curve(self, correct: np.ndarray) -> list[tuple[float, float]]:
        """Sizes of attack, each with the share of examples that are correct and certified against it."""
        reached = np.sort(self.tolerated[correct & ~np.isnan(self.tolerated)])
        sizes = np.unique(reached)
        if len(sizes) > CURVE_POINTS:
            sizes = np.quantile(reached, np.linspace(0, 1, CURVE_POINTS), method="lower")
        sizes = np.union1d(sizes, [0, self.asked])
        shares = (len(reached) - np.searchsorted(reached, sizes, side="left")) / len(correct)
        return list(zip(sizes.tolist(), shares.tolist(), strict=True))

    def median(self, correct: np.ndarray) -> float | None:
        """The largest attack against which half of the examples are correct and certified."""
        ranked = np.sort(np.where(correct, np.nan_to_num(self.tolerated, nan=-math.inf), -math.inf))
        middle = float(ranked[len(ranked) // 2])
        return middle if middle >= 0 else None


@dataclass(frozen=True)
class Certificate:
    """One kind's result: what it covers and assumes, what stands in its way, and each example's figures."""

    kind: str
    covers: str
    assumptions: list[str]
    obstacles: list[str]  # why it is not proved for this run
    error: float = 0.0  # the chance that what it says of one example is false
    predictions: np.ndarray | None = None  # None where it gives no figures
    levels: list[Level] = field(default_factory=list)
    reach: np.ndarray | None = None  # each example is certified while facts["shift"] is less than this
    facts: dict[str, JsonValue] = field(default_factory=dict)

    @property
    def proved(self) -> bool:
        return not self.obstacles

    def certified(self, examples: int) -> np.ndarray:
        """Which predictions hold against the threat as it was asked."""
        if not self.levels:
            return np.zeros(examples, bool)
        return self.levels[0].tolerated >= self.levels[0].asked

    def correct(self, labels: np.ndarray) -> np.ndarray:
        return np.zeros(len(labels), bool) if self.predictions is None else self.predictions == labels

    def certified_accuracy(self, labels: np.ndarray) -> float:
        """Give the share of examples that are both correct and certified."""
        return float((self.correct(labels) & self.certified(len(labels))).mean())
