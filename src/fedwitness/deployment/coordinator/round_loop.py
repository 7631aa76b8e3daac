"""The round loop among sites that come and go."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.status import Activity, publishing
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint, Enrolment, Revocation
from fedwitness.server.federation import Federation
from fedwitness.server.issuer import Issuer
from fedwitness.server.rounds import Round
from fedwitness.settings import Settings

MAX_ATTEMPTS = 5  # at one round, and at handing one site the final model
RETRY_SECONDS = 2.0
REMIND_SECONDS = 60.0
POLL_SECONDS = 0.1
EVERYONE = 100_000  # sites train at the same time, so every copy of a round is out at once

logger = logging.getLogger(__name__)


class TooFewUpdates(InputError):
    pass


def require_delivered(missed: Mapping[str, str]) -> None:
    if missed:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in missed.items())
        raise InputError(
            f"Training is finished, but the final model did not reach every site. Start the server again to "
            f"deliver it.{lines}"
        )


class Coordinator(Federation):
    def __init__(
        self,
        issuer: Issuer,
        settings: Settings,
        grid: Grid,
        roster: LiveRoster,
        task: Task,
        say: Callable[[str], None],
    ) -> None:
        timeout = settings.deployment.round_timeout
        super().__init__(
            issuer, settings, grid, self._admitted, task.test_data, timeout=timeout, window=EVERYONE
        )
        self._roster, self._say, self._run = roster, say, issuer.run
        self._revoked = {entry.client for entry in issuer.run.of_kind(Revocation)}
        self._outline, self._encodings = task.outline, dict[str, str]()
        self._gathered = False
        self._said: tuple[str, float] = ("", 0.0)
        self._doing: tuple[str, frozenset[str]] = ("starting", frozenset())
        self.delivered: set[str] = set()
        provisioned, counted = len(self._members()), settings.clients.count
        if (settings.privacy or settings.aggregation.rule == "topagg") and provisioned != counted:
            logger.warning(
                "Sums are scaled for clients.count = %d, but %d sites are provisioned.", counted, provisioned
            )

    def run(self, on_round: Callable[[Checkpoint], None]) -> dict[str, str]:
        """Finish the run and hand out its model. Returns the sites that did not get it, with the reasons."""
        with publishing(self._run.folder, self._activity):
            for checkpoint in self.rounds():
                on_round(checkpoint)
            return self._deliver()

    def train(self, number: int) -> None:
        for attempt in range(1, MAX_ATTEMPTS + 1):
            self._wait_for_sites(number)
            try:
                return super().train(number)
            except TooFewUpdates as error:
                if attempt == MAX_ATTEMPTS:
                    raise InputError(
                        f"{error} That happened {MAX_ATTEMPTS} times. Mend the cause and start the server "
                        "again: it resumes."
                    ) from None
                logger.warning("%s It will be repeated.", error)
                time.sleep(RETRY_SECONDS * attempt)

    def _wait_for_sites(self, number: int) -> None:
        """Sites that are still starting get a while to join the first round after the server starts."""
        quorate_since = None
        while True:
            members, present, needed = self._members(), set(self._online().values()), self._quorum()
            absent = [name for name in members if name not in present]
            if len(present) < needed:
                quorate_since = None
                self._waiting(f"round {number} needs more sites ({len(present)} of {needed})", absent)
            else:
                quorate_since = quorate_since or time.monotonic()
                patience = 0 if self._gathered else self.settings.deployment.gather_seconds
                if not absent or time.monotonic() - quorate_since >= patience:
                    self._gathered = True
                    return
                self._waiting(f"round {number} starts within {patience:g} s", absent)
            time.sleep(POLL_SECONDS)

    def _quorum(self) -> int:
        per_round = self.settings.clients.per_round or EVERYONE
        return self.settings.deployment.min_sites or min(len(self._members()), per_round) // 2 + 1

    def _replies(self, round: Round) -> Iterator[tuple[str, RecordDict]]:
        chosen = self._sample(round.number)
        yield from self._awaited_replies(round, chosen, f"round {round.number}: {round.stage}")
        round.drop_unanswered()
        usable = len(chosen) - len(round.dropped)
        needed = min(self._quorum(), self.settings.clients.per_round or EVERYONE)
        # Under [privacy] a round ends in the same way however many reply, or that would tell of them.
        if round.stage == "train" and usable < needed and not self.settings.privacy:
            reasons = "".join(f" {client}: {reason}." for client, reason in list(round.dropped.items())[:3])
            raise TooFewUpdates(
                f"Round {round.number} got {usable} of the {needed} updates it needs.{reasons}"
            )

    def _awaited_replies(
        self, round: Round, chosen: Mapping[int, str], doing: str
    ) -> Iterator[tuple[str, RecordDict]]:
        awaited = frozenset(chosen.values())
        self._doing = doing, awaited
        for client, reply in self._send(round, chosen):
            awaited -= {client, *round.dropped}
            self._doing = doing, awaited
            self._compare_classes(client, reply.pop("site", None))
            yield client, reply

    def _compare_classes(self, client: str, about: object) -> None:
        """Where the federation has no names for its classes, the sites' own can still be seen to differ."""
        digest = str(about.get("encoding", "")) if isinstance(about, ConfigRecord) else ""
        if digest and client not in self._encodings:
            if others := [name for name, theirs in self._encodings.items() if theirs != digest]:
                logger.warning(
                    "%s and %s name or order their classes differently, so their labels may be swapped. Give "
                    "the names as deployment.classes, provision again, and start a new run.",
                    *(others[0], client),
                )
            self._encodings[client] = digest

    def _config(self, round: Round) -> ConfigRecord:
        config = super()._config(round)
        config["training"] = self.settings.training.model_dump_json()
        config["outline"] = self._outline.model_dump_json()
        config["seed"] = 0  # sites order their batches by it; the run's own seed stays on the server
        return config

    def _deliver(self) -> dict[str, str]:
        attempts, reasons = Counter[str](), dict[str, str]()
        until = time.monotonic() + self.settings.deployment.round_timeout
        self.delivered |= set(filter(self.engine.signatures.has_final_model, self._members()))
        while True:
            missing = [name for name in self._members() if name not in self.delivered]
            due = [name for name in missing if attempts[name] < MAX_ATTEMPTS]
            if not due or time.monotonic() > until:
                return {name: reasons.get(name, "it was not connected") for name in missing}
            if chosen := {node: name for node, name in self._admitted().items() if name in due}:
                attempts.update(chosen.values())
                round = self.engine.begin(self._run.latest.round, "release")
                for client, _ in self._awaited_replies(round, chosen, "delivering the final model"):
                    round.settle(client)
                    self.delivered.add(client)
                round.drop_unanswered()
                reasons |= round.dropped
            else:
                self._waiting("the final model is ready", due)
                time.sleep(POLL_SECONDS)

    def _members(self) -> list[str]:
        """The sites that may be sent a copy, once the ledger has caught up with the roster."""
        roster, _ = self._roster.current()
        for name, member in roster.sites.items():
            enrolled = self._run.clients.get(name)
            if enrolled and enrolled.public_key != member.public_key:
                raise InputError(
                    f"{self._run.folder} knows {name} by another key. Give the federation folder that the "
                    "run was started with."
                )
            if enrolled and member.revoked and name not in self._revoked:
                self._run.record(Revocation(client=name))
                self._revoked.add(name)
                self._say(f"{name} is revoked")
        return [name for name in roster.active if name not in self._revoked]

    def _online(self) -> dict[int, str]:
        """A node's name comes from its key, which the SuperLink has checked."""
        roster, names = self._roster.current()
        known = {
            node.node_id: names[node.public_key] for node in self.grid.get_nodes() if node.public_key in names
        }
        return {
            n: name for n, name in known.items() if not (roster.sites[name].revoked or name in self._revoked)
        }

    def _admitted(self) -> dict[int, str]:
        self._members()
        online, (roster, _) = self._online(), self._roster.current()
        for name in sorted(set(online.values()) - self._run.clients.keys()):
            key = roster.sites[name].public_key
            self._run.record(Enrolment(client=name, row=len(self._run.clients), public_key=key))
        return online

    def _waiting(self, why: str, names: list[str]) -> None:
        self._doing = why, frozenset(names)
        text = f"{why}: waiting for {', '.join(names) or 'more sites to be provisioned'}"
        if text != self._said[0] or time.monotonic() - self._said[1] > REMIND_SECONDS:
            self._said = text, time.monotonic()
            self._say(text)

    def _activity(self) -> Activity:
        (roster, _), (doing, awaited) = self._roster.current(), self._doing
        return Activity(
            rounds=self.settings.rounds,
            doing=doing,
            waiting_for=sorted(awaited),
            connected=sorted(self._online().values()),
            members=roster.active,
            revoked=[name for name, member in roster.sites.items() if member.revoked],
        )
