"""What the `[evidence]` table asks for as a run goes. A failure gives a warning, and never stops the run."""

import logging
import math
import time

from fedwitness.errors import FedwitnessError
from fedwitness.evidence.pruning import Pruner
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.timestamps import stamp
from fedwitness.exclusions import keep_from_flower
from fedwitness.settings.evidence import EvidenceSettings

logger = logging.getLogger(__name__)


def look_after(run: Recorder, settings: EvidenceSettings) -> None:
    """Have the run pruned and timestamped as it goes, if the settings ask for that."""
    keep_from_flower(run.folder)  # a resumed run may have been moved
    if settings.prune:
        pruner = Pruner(run, settings.keep)
        if pruner.why_not:
            logger.warning("evidence.prune has no effect on this run: %s.", pruner.why_not)
        run.after_commit.append(_Pruning(run, pruner))
    if settings.timestamp_url:
        stamping = _Stamping(run, settings.timestamp_url, settings.timestamp_seconds)
        stamping.now()  # so that a wrong address shows at once
        run.after_commit.append(stamping.if_due)
        run.before_close.append(stamping.now)


class _Pruning:
    def __init__(self, run: Recorder, pruner: Pruner) -> None:
        self._run, self._pruner, self._next = run, pruner, 0

    def __call__(self) -> None:
        latest = self._run.latest.model
        try:
            problems = self._pruner.prune(self._run, range(self._next, latest)).problems
            self._next = latest - 1
        except OSError as error:
            problems = [str(error)]
        for problem in problems:
            logger.warning("A model was not pruned: %s", problem)


class _Stamping:
    def __init__(self, run: Recorder, url: str, seconds: float) -> None:
        self._run, self._url, self._seconds, self._tried = run, url, seconds, -math.inf

    def if_due(self) -> None:
        if time.monotonic() - self._tried >= self._seconds:
            self.now()

    def now(self) -> None:
        try:
            stamp(self._run, self._url, [])
        except (FedwitnessError, OSError) as error:
            logger.warning("Line %d of the ledger has no timestamp. %s", len(self._run.entries), error)
        self._tried = time.monotonic()
