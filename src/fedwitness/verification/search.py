"""The one search of a run's copies, whatever the suspect is.

Weights, adapters, answers, text and a bundle's patches are each a `Source` of vectors. A source is told only
which unmarked model to read against, and is given no code. The search compares its vectors with the codes,
takes off what others could have learnt of them, and decides how far to go.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from fedwitness.evidence.entries import Copy
from fedwitness.theorem.threshold import views_of
from fedwitness.verification.references import Regions
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import Reading, Score

# Code values to compare before a scan may stop short of the farther rounds: a few seconds' work.
ROUTINE_WORK = 2_000_000_000
CLEAR_CASE = 3  # times the threshold: above it, a second reading adds nothing


@dataclass(frozen=True)
class Routine:
    """How much a scan reads in any case. Beyond that, it stops at the first model that names nobody new."""

    work: Callable[[int], int]  # that of reading a model with so many copies, in code values
    models: float = math.inf  # so many are enough, however little work they were
    until_found: bool = True  # whether to go on while nobody is named


@dataclass(frozen=True)
class Source:
    """One way of reading a suspect against a run's unmarked models, which go by their numbers."""

    models: Sequence[int]  # the likeliest first
    copies: Callable[[int], Sequence[Copy]]  # those of a model that this source can read
    # The vectors for a model's copies. What lies outside the regions, if there are any, need not be read.
    read: Callable[[int, Regions | None], Iterable[Reading]]
    nearest: int | None = None  # the model most like the suspect
    exact: Collection[int] = ()  # the ledger indices of the copies that the suspect is, bit for bit
    routine: Routine | None = None  # without one, every model is read
    label: str | None = None  # takes the layer's place in a score
    whole: bool = False  # whether to test all layers together only, and none alone


@dataclass(frozen=True)
class Scan:
    """How the scan of one source ended."""

    is_clear: bool  # a score is so high that reading the suspect more closely would add nothing
    notes: list[str]  # on the rounds that were left


class Search:
    """Gathers one suspect's scores in one run, from any number of sources.

    `tests` is the most that all its scans could make. `threshold` must already pay for them, and only then
    may a scan stop, or another follow, because of what was found.
    """

    def __init__(self, exposure: Exposure, tests: int, threshold: float, all_rounds: bool = False) -> None:
        self._exposure, self._tests_left = exposure, tests
        self._threshold, self._all_rounds = threshold, all_rounds
        self.scores: list[Score] = []

    @property
    def passing(self) -> list[Score]:
        """The scores so far that reach the threshold."""
        return [score for score in self.scores if score.z >= self._threshold]

    def scan(self, source: Source) -> Scan:
        """Score the copies of the source's models in order, until further ones are not worth reading."""
        waiting, first = list(source.models), len(self.scores)
        found: set[str] = set()
        work = models = 0
        while waiting:
            number = waiting.pop(0)
            if not (copies := source.copies(number)):
                continue
            scores = self._score(source, number, copies)
            self.scores += scores
            if self._all_rounds or (routine := source.routine) is None:
                continue
            named = {score.copy.client for score in scores if score.z >= self._threshold}
            is_promising = bool(named - found) or (routine.until_found and not found)
            found |= named
            work, models = work + routine.work(len(copies)), models + 1
            if not is_promising and (work >= ROUTINE_WORK or models >= routine.models):
                break
        is_clear = any(score.z >= CLEAR_CASE * self._threshold for score in self.scores[first:])
        note = f"the {len(waiting)} rounds least like the suspect were not searched; --all-rounds does that"
        return Scan(is_clear, [note] if waiting and not source.exact else [])

    def _score(self, source: Source, number: int, copies: Sequence[Copy]) -> list[Score]:
        scores: list[Score] = []
        for group, regions in self._exposure.groups(copies, source.nearest, source.exact):
            for reading in source.read(number, regions):
                self._tests_left -= len(group) * (1 if source.whole else views_of(len(reading)))
                if self._tests_left < 0:
                    raise RuntimeError("The search makes more tests than its threshold pays for.")
                scores += self._exposure.score(group, reading, source.nearest, source.exact, source.whole)
        return [replace(score, view=source.label) for score in scores] if source.label else scores
