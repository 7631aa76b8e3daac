"""What clients report of their copies on their own data. It is their word, and no evidence."""

import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError
from torch import Tensor

from fedwitness.encoding import listed
from fedwitness.evidence import paths
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.stored_files import lines_of

EXAMPLES = "examples"
# A client chooses the names. These fit a table's heading, and both TensorBoard and MLflow take them.
METRIC_NAME = re.compile(r"\w[\w -]{0,39}")
MOST_METRICS = 12

Scores = dict[str, float]

logger = logging.getLogger(__name__)


class Evaluation(BaseModel):
    """The scores that clients reported after one round."""

    round: NonNegativeInt
    clients: dict[str, dict[str, int | FiniteFloat]]  # each one's metrics, with its count of examples

    @property
    def metrics(self) -> list[str]:
        """The metrics' names, with those that the most clients report first."""
        counts = Counter(name for scores in self.clients.values() for name in scores if name != EXAMPLES)
        return [name for name, _ in counts.most_common(MOST_METRICS)]


def numbers_in(metrics: Mapping[str, object], most: int | None = MOST_METRICS) -> Scores:
    """The first `most` metrics that are single, finite numbers, under names that are safe to show.

    A warning names those that are left out.
    """
    scores, left_out = Scores(), []
    for given, value in metrics.items():
        name, number = re.sub(r"[^\w -]", "_", given[:40]), _number(value)
        if number is not None and METRIC_NAME.fullmatch(name) and name not in scores and len(scores) != most:
            scores[name] = number
        elif value is not None:
            left_out.append(name)
    if left_out:
        _warn_once(listed(left_out))
    return scores


def _number(value: object) -> float | None:
    if isinstance(value, np.generic | np.ndarray | Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return value + 0 if isinstance(value, int | float) and math.isfinite(value) else None


@lru_cache
def _warn_once(names: str) -> None:
    logger.warning(
        "The metrics %s are not recorded. Each must be one finite number, with a name that is its own within "
        "40 characters, and a site may report %d.",
        *(names, MOST_METRICS),
    )


def record_evaluation(run: Evidence, evaluation: Evaluation) -> None:
    """Append an evaluation durably. A last line that a crash tore is ended first, so it spoils no other."""
    with (run.folder / paths.EVALUATIONS).open("ab+") as file:
        if file.seek(0, 2) and file.seek(-1, 2) and file.read(1) != b"\n":
            file.write(b"\n")
        file.write(json.dumps(evaluation.model_dump()).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def evaluations_of(run: Evidence) -> tuple[dict[int, Evaluation], list[str]]:
    """The last evaluation of each round, and a warning to show with them if any line is damaged."""
    found, damaged = {}, []
    for number, line in enumerate(lines_of(run.folder / paths.EVALUATIONS), start=1):
        try:
            evaluation = Evaluation.model_validate_json(line)
            found[evaluation.round] = evaluation
        except ValidationError:
            damaged += [number] * bool(line)
    warnings = []
    if damaged:
        more = f", and so are {len(damaged) - 1} more" * (len(damaged) > 1)
        warnings = [
            f"Line {damaged[0]} of {paths.EVALUATIONS} is damaged{more}. The sites' figures that were there "
            "are missing here."
        ]
    return {number: each for number, each in found.items() if each.clients}, warnings
