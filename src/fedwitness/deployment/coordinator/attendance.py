"""Which sites belong, which are connected, and waiting until there are enough."""

import logging
import time
from collections.abc import Callable, Collection

from flwr.serverapp import Grid

from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.errors import InputError
from fedwitness.evidence.activity import Activity
from fedwitness.evidence.entries import Revocation
from fedwitness.evidence.recording import Recorder
from fedwitness.settings import Settings

REMIND_SECONDS = 60.0
POLL_SECONDS = 0.1
EVERYONE = 100_000  # sites train at the same time, so every copy of a round is out at once

logger = logging.getLogger(__name__)


class Attendance:
    """Keeps a run in step with the roster, and waits for its sites."""

    run: Recorder

    def __init__(
        self,
        settings: Settings,
        grid: Grid,
        roster: LiveRoster,
        say: Callable[[str], None],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._sleep = sleep
        self._settings, self._grid, self._roster, self._say = settings, grid, roster, say
        self._revoked: set[str] = set()
        self._gathered = False
        self._said: tuple[str, float] = ("", 0.0)
        self.doing: tuple[str, Collection[str]] = ("starting", ())  # and whom that waits for

    def follow(self, run: Recorder) -> None:
        self.run, self._revoked = run, {entry.client for entry in run.of_kind(Revocation)}

    def check_count(self) -> None:
        settings, provisioned = self.run.settings, len(self.members())
        clients, is_scaled = settings.clients, settings.privacy or settings.aggregation.rule == "topagg"
        if is_scaled and provisioned != len(clients.members):
            share = f" ({len(clients.members)} in group {clients.group})" * (clients.groups > 1)
            logger.warning(
                "Sums are scaled for clients.count = %d%s, but %d sites are provisioned.",
                *(clients.count, share, provisioned),
            )

    def members(self) -> list[str]:
        """The sites that may be sent a copy, once the ledger has caught up with the roster."""
        roster, _ = self._roster.current()
        for name, member in roster.sites.items():
            enrolled = self.run.clients.get(name)
            if enrolled and enrolled.public_key != member.public_key:
                raise InputError(
                    f"{self.run.folder} knows {name} by another key. Give the federation folder that the run "
                    "was started with."
                )
            if enrolled and member.revoked and name not in self._revoked:
                self.run.record(Revocation(client=name))
                self._revoked.add(name)
                self._say(f"{name} is revoked")
        return self._expected()

    def _expected(self) -> list[str]:
        return [name for name in self._roster.current()[0].active if name not in self._revoked]

    def online(self) -> dict[int, str]:
        """Name the connected nodes by their keys, which the SuperLink has checked."""
        roster, names = self._roster.current()
        known = {n.node_id: names[n.public_key] for n in self._grid.get_nodes() if n.public_key in names}
        return {
            n: name for n, name in known.items() if not (roster.sites[name].revoked or name in self._revoked)
        }

    def admitted(self) -> dict[int, str]:
        """Enrol the connected sites, and give their names by node id."""
        self.members()
        online = self.online()
        for name in sorted(online.values()):
            self.enrol(name)
        return online

    def enrol(self, name: str) -> None:
        if name not in self.run.clients:
            site = self._roster.current()[0].sites[name]
            self.run.enrol(name, public_key=site.public_key, key_made_by=site.key_made_by)

    def quorum(self, per_round: int | None) -> int:
        """Give the number of updates that a round needs."""
        return self._quorum_of(self.members(), per_round)

    def _quorum_of(self, members: list[str], per_round: int | None) -> int:
        needed = self._settings.deployment.min_sites or min(len(members), per_round or EVERYONE) // 2 + 1
        # An app's wrapper may have settings of its own, which only its run knows.
        aggregation = (self.run.settings if hasattr(self, "run") else self._settings).aggregation
        return max(needed, aggregation.min_sites if aggregation.secure else 0)

    def wait_for_sites(self, number: int) -> None:
        """Wait for enough sites. Those still starting get a while to join the server's first round."""
        self._gather(f"round {number}", self.members, needs_quorum=True)

    def wait_for_app(self, needs_quorum: bool) -> None:
        """Waits as the first round does, and only once. It needs no run, since an app may have none yet."""
        if not self._gathered:
            self._gather("the app", self._expected, needs_quorum)

    def _gather(self, what: str, expected: Callable[[], list[str]], needs_quorum: bool) -> None:
        quorate_since = None
        while True:
            members, present = expected(), set(self.online().values())
            needed = self._quorum_of(members, self._settings.clients.per_round) if needs_quorum else 0
            absent = [name for name in members if name not in present]
            if len(present) < needed:
                quorate_since = None
                self.wait(f"{what} needs more sites ({len(present)} of {needed})", absent)
            else:
                quorate_since = quorate_since or time.monotonic()
                patience = 0 if self._gathered else self._settings.deployment.gather_seconds
                if not absent or time.monotonic() - quorate_since >= patience:
                    self._gathered = True
                    return
                self.wait(f"{what} starts within {patience:g} s", absent)

    def wait(self, why: str, names: list[str]) -> None:
        self.doing = why, names
        text = f"{why}: waiting for {', '.join(names) or 'more sites to be provisioned'}"
        if text != self._said[0] or time.monotonic() - self._said[1] > REMIND_SECONDS:
            self._said = text, time.monotonic()
            self._say(text)
        self._sleep(POLL_SECONDS)

    def activity(self, rounds: int | None) -> Activity:
        (roster, _), (doing, awaited) = self._roster.current(), self.doing
        return Activity(
            rounds=rounds,
            doing=doing,
            waiting_for=sorted(awaited),
            connected=sorted(self.online().values()),
            members=roster.active,
            revoked=[name for name, member in roster.sites.items() if member.revoked],
        )
