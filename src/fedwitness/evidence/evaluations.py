"""What clients report of their copies on their own data. It is their word, and no evidence."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence

EXAMPLES = "examples"
# A client chooses the names. These fit a table's heading, and both TensorBoard and MLflow take them.
METRIC_NAME = re.compile(r"\w[\w -]{0,39}")
MOST_METRICS = 12

Scores = dict[str, float]


class Evaluation(BaseModel):
    round: NonNegativeInt
    clients: dict[str, dict[str, int | FiniteFloat]]  # each one's metrics, with its count of examples

    @property
    def metrics(self) -> list[str]:
        """Those that the most clients report, first."""
        counts = Counter(name for scores in self.clients.values() for name in scores if name != EXAMPLES)
        return [name for name, _ in counts.most_common(MOST_METRICS)]


def numbers_in(metrics: Mapping[str, object]) -> Scores:
    """The first few metrics that are single, finite numbers, under names that are safe to show."""
    numbers = ((name, v) for name, v in metrics.items() if isinstance(v, int | float) and math.isfinite(v))
    plain = ((re.sub(r"[^\w -]", "_", name[:40]), value + 0) for name, value in numbers)
    return dict(islice((each for each in plain if METRIC_NAME.fullmatch(each[0])), MOST_METRICS))


def record_evaluation(run: Evidence, evaluation: Evaluation) -> None:
    with (run.folder / paths.EVALUATIONS).open("ab+") as file:
        if file.seek(0, 2) and file.seek(-1, 2) and file.read(1) != b"\n":  # torn by a crash
            file.write(b"\n")
        file.write(json.dumps(evaluation.model_dump()).encode() + b"\n")


def evaluations_of(run: Evidence) -> dict[int, Evaluation]:
    """The last of each round, without any line that a crash has torn."""
    path, found = run.folder / paths.EVALUATIONS, {}
    for line in path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if path.exists() else ():
        with suppress(ValidationError):
            evaluation = Evaluation.model_validate_json(line)
            found[evaluation.round] = evaluation
    return {number: each for number, each in found.items() if each.clients}
