"""Keys that the gate refused, and kits that run twice, for the log and `status`.

Anyone who reaches the port can cause a refusal. So the record has a fixed size, each of its rows is logged
at most once an hour, and none holds any text that a caller sent.
"""

import logging
import math
import time
from base64 import b64decode
from collections import defaultdict, deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, PrivateAttr

from fedwitness.errors import InputError
from fedwitness.evidence.fingerprint import fingerprint
from fedwitness.evidence.paths import REFUSALS
from fedwitness.stored import StoredFile

MOST_STRANGERS = 10  # keys with a row of their own; all further ones share one
LOG_SECONDS = 3600.0
GREETINGS_KEPT = 8  # of each site: enough to see four processes take turns

Kind = Literal["unknown", "revoked", "clock", "twice"]

logger = logging.getLogger(__name__)


class Incident(BaseModel):
    """All that happened of one kind, to one site or key."""

    kind: Kind
    site: str | None = None  # only where the request had that site's signature
    key: str | None = None  # a stranger's fingerprint
    address: str = ""  # of the latest request
    count: int = 0
    first: str
    last: str = ""
    _logged: float = PrivateAttr(-math.inf)

    def __str__(self) -> str:
        what = {
            "unknown": f"The key {self.key} was refused" if self.key else "Other strangers were refused",
            "revoked": f"{self.site} was refused, since it is revoked",
            "clock": f"{self.site} was refused, since its clock is wrong",
            "twice": f"The kit of {self.site} was running twice. Stop one, or revoke it if neither should",
        }[self.kind]
        times = f"{self.count:,} times since {self.first}, last" if self.count > 1 else "once,"
        return f"{what} (seen {times} at {self.last} from {self.address})."


class Refusals(StoredFile):
    """A run's incidents. They are no evidence."""

    incidents: list[Incident] = Field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read those of a run, or of all its groups. A damaged file counts as none."""
        with suppress(InputError):
            return cls.read(folder / REFUSALS)
        return cls()


class Doorkeeper:
    """Counts and logs incidents, on top of those that `folder` has from earlier starts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._incidents = {(each.kind, each.site, each.key): each for each in Refusals.of(folder).incidents}
        self._strangers = 0  # new keys since this start, so that an old flood hides none for good
        self._greetings: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=GREETINGS_KEPT))

    def record(self) -> Refusals:
        """Give the incidents as they stand. Another thread may ask."""
        return Refusals(incidents=[each.model_copy() for each in list(self._incidents.values())])

    def refused_stranger(self, claimed_key: str, address: str) -> None:
        """Note a request that no key on the roster signed."""
        key = _fingerprint_of(claimed_key)
        if key and ("unknown", None, key) not in self._incidents:
            self._strangers += 1
            known = [name for name in self._incidents if name[2]]
            if self._strangers > MOST_STRANGERS:
                key = None
            elif len(known) >= MOST_STRANGERS:
                del self._incidents[known[0]]
        self.note("unknown", address, key=key)

    def greeted(self, site: str, process: str, address: str) -> None:
        """Note which of a site's processes greets. After a restart the earlier one never comes back."""
        seen, now = self._greetings[site], hash(process)
        if seen and seen[-1] != now and now in seen and seen.count(seen[-1]) > 1:
            self.note("twice", address, site)
        if not seen or seen[-1] != now:
            seen.append(now)

    def note(self, kind: Kind, address: str, site: str | None = None, key: str | None = None) -> None:
        """Count one incident, and log it unless its like was logged lately."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        incident = self._incidents.get((kind, site, key)) or Incident(
            kind=kind, site=site, key=key, first=now
        )
        incident.count, incident.last, incident.address = incident.count + 1, now, address
        self._incidents[kind, site, key] = incident
        if time.monotonic() - incident._logged >= LOG_SECONDS:
            incident._logged = time.monotonic()
            logger.warning("%s", incident)


def _fingerprint_of(header: str) -> str | None:
    """The fingerprint that `doctor` shows at the site, of a key in Flower's form: PEM, in base64."""
    with suppress(ValueError):
        _, *lines, _ = b64decode(header).splitlines()
        return fingerprint(b64decode(b"".join(lines)).hex())
    return None
