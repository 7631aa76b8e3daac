"""Recording what clients are asked to run, before the copies that go with it."""

import logging
import math
from importlib.metadata import version

from fedwitness.evidence.entries import Program
from fedwitness.evidence.programs import Table, change_of, digests_of
from fedwitness.evidence.recording import Recorder
from fedwitness.server.rounds import Round

VERSION = version("fedwitness")

logger = logging.getLogger(__name__)


class Programs:
    """Writes a `Program` entry whenever a stage's copies go out with other code or settings than before."""

    def __init__(self, run: Recorder) -> None:
        self._run = run
        self._latest = {each.stage: each for each in run.of_kind(Program)}
        self.describe(None, {})

    def describe(self, code: str | None, settings: Table) -> None:
        """Name the code and the settings that clients run, as `digests_of` takes them."""
        self._code, self._settings = code, settings

    def follow(self, grid: object) -> None:
        """Take the app's bundle and `--run-config` from Flower, if it started the app and we did not."""
        run = getattr(grid, "run", None)
        if self._code is None and run and run.fab_hash:
            self.describe(run.fab_hash, run.override_config)

    def note(self, round: Round, *config_records: Table) -> None:
        """Record the program of the next copy, whose message has these records, unless it is on record."""
        # The built-in client reads nothing from its messages but the settings and our own protocol.
        digests = digests_of(self._code, self._settings, *config_records if self._run.wrapped else ())
        last = self._latest.get(round.stage)
        if round.stage == "release" or (last and (last.digests, last.fedwitness) == (digests, VERSION)):
            return
        numbers = {
            name: value
            for name, value in self._settings.items()
            if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        }
        entry = Program(
            round=round.number, stage=round.stage, digests=digests, fedwitness=VERSION, numbers=numbers
        )
        self._latest[round.stage] = self._run.record(entry)
        if last and round.stage == "train" and (change := change_of(last, entry)):
            logger.warning("round %d: %s", round.number, change)
