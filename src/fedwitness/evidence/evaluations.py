"""The metrics that clients and an app report. They are their word, and no evidence."""

import json
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from fedwitness.encoding import listed
from fedwitness.evidence import paths
from fedwitness.evidence.run_record import RunRecord
from fedwitness.evidence.stored_files import lines_of

EXAMPLES = "examples"
# A client chooses how many metrics it sends, and their names, so it could otherwise fill the disk.
MOST_METRICS, MOST_OF_AN_APP, LONGEST_NAME = 32, 1000, 80

Scores = dict[str, float]
# An app's evaluation at the server, and what its strategy makes of the clients' replies in either stage.
Source = Literal["central", "evaluate", "train"]

logger = logging.getLogger(__name__)


class Evaluation(BaseModel):
    """The scores that were reported of one round."""

    round: NonNegativeInt
    clients: dict[str, dict[str, int | FiniteFloat]]  # each one's metrics, with its count of examples
    app: dict[Source, dict[str, int | FiniteFloat]] = {}
    entries: NonNegativeInt | None = None  # of the ledger by then; format 2 does not say

    @property
    def metrics(self) -> list[str]:
        """The metrics' names, with those that the most clients report first."""
        counts = Counter(name for scores in self.clients.values() for name in scores if name != EXAMPLES)
        return [name for name, _ in counts.most_common(MOST_METRICS)]


def numbers_in(metrics: Mapping[str, object], most: int = MOST_METRICS) -> Scores:
    """The first `most` metrics that are single, finite numbers, with names cut short and made printable.

    A warning names those that are left out.
    """
    scores, left_out = Scores(), []
    for given, value in metrics.items():
        name, number = "".join(c if c.isprintable() else "_" for c in given[:LONGEST_NAME]), _number(value)
        if number is not None and name.strip() and name not in scores and len(scores) < most:
            scores[name] = number
        elif value is not None:
            left_out.append(name)
    if left_out:
        _warn_once(listed(left_out))
    return scores


def _number(value: Any) -> float | None:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:  # NumPy's, or a tensor
        value = value.item()
    return value + 0 if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None


@lru_cache
def _warn_once(names: str) -> None:
    logger.warning(
        "The metrics %s are not recorded. Each must be one finite number, with a name that is its own within "
        "%d characters, and a site may report %d.",
        *(names, LONGEST_NAME, MOST_METRICS),
    )


def record_evaluation(run: RunRecord, evaluation: Evaluation) -> None:
    """Append an evaluation durably. A last line that a crash tore is ended first, so it spoils no other."""
    with (run.folder / paths.EVALUATIONS).open("ab+") as file:
        if file.seek(0, 2) and file.seek(-1, 2) and file.read(1) != b"\n":
            file.write(b"\n")
        file.write(json.dumps(evaluation.model_dump() | {"entries": len(run.entries)}).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def evaluations_of(run: RunRecord) -> tuple[dict[int, Evaluation], list[str]]:
    """The last scores of each round from each source, and a warning if any line is damaged."""
    found, damaged = dict[int, Evaluation](), []
    for number, line in enumerate(lines_of(run.folder / paths.EVALUATIONS), start=1):
        try:
            evaluation = Evaluation.model_validate_json(line)
            if earlier := found.get(evaluation.round):
                evaluation.clients = evaluation.clients or earlier.clients
                evaluation.app = earlier.app | evaluation.app
            found[evaluation.round] = evaluation
        except ValidationError:
            damaged += [number] * bool(line)
    warnings = []
    if damaged:
        more = f", and so are {len(damaged) - 1} more" * (len(damaged) > 1)
        warnings = [
            f"Line {damaged[0]} of {paths.EVALUATIONS} is damaged{more}. The figures that were there "
            "are missing here."
        ]
    return dict(sorted(found.items())), warnings
