"""The built-in round loop, among sites that come and go."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedwitness.deployment.common.roster import LiveRoster
from fedwitness.deployment.common.task import Task
from fedwitness.deployment.coordinator.attendance import EVERYONE, Attendance
from fedwitness.deployment.coordinator.final_copies import deliver
from fedwitness.deployment.coordinator.quorum import require_quorum, until_quorate
from fedwitness.deployment.coordinator.status import publishing
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.server.federation import Federation
from fedwitness.server.issuer import Issuer
from fedwitness.server.rounds import Round
from fedwitness.settings import Settings


class Coordinator(Federation):
    """Runs the built-in rounds on the sites, and hands out the final model."""

    def __init__(
        self,
        issuer: Issuer,
        settings: Settings,
        grid: Grid,
        roster: LiveRoster,
        task: Task,
        say: Callable[[str], None],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._sites = sites = Attendance(settings, grid, roster, say, sleep)
        sites.follow(issuer.run)
        timeout = settings.deployment.round_timeout
        super().__init__(
            issuer, settings, grid, sites.admitted, task.test_data, timeout, EVERYONE, sleep=sleep
        )
        self._outline, self.encodings = task.outline, dict[str, str]()
        self._epsilons: dict[str, object] = {}  # as each site's latest reply has it
        self.delivered: set[str] = set()
        sites.check_count()

    def run(self, on_round: Callable[[Checkpoint], None]) -> dict[str, str]:
        """Finish the run and hand out its model. Returns the sites that did not get it, with the reasons."""
        with publishing(self.issuer.run.folder, partial(self._sites.activity, self.settings.rounds)):
            for checkpoint in self.rounds():
                on_round(checkpoint)
            seconds = self.settings.deployment.round_timeout
            return deliver(self.engine, self._sites, self._send, seconds, self.delivered)

    def train(self, number: int) -> None:
        def attempt() -> None:
            self._sites.wait_for_sites(number)
            Federation.train(self, number)

        until_quorate(attempt, self.sleep)

    def _replies(self, round: Round) -> Iterator[tuple[str, RecordDict]]:
        chosen = self._sample(round.number)
        self._sites.doing = f"round {round.number}: {round.stage}", round.outstanding
        for client, reply in self._send(round, chosen):
            self._compare_classes(client, about := reply.pop("site", None))
            self._epsilons[client] = about.get("epsilon") if isinstance(about, ConfigRecord) else None
            yield client, reply

    def _epsilon_of(self, client: str) -> float | None:
        claim = self._epsilons[client]
        return claim if isinstance(claim, float) and 0 < claim < math.inf else None

    def _require_quorum(self, round: Round) -> None:
        require_quorum(round, len(round.addressed), self._sites, self.settings.clients.per_round)

    def _compare_classes(self, client: str, about: object) -> None:
        """Where the federation has no names for its classes, the sites' own can still be seen to differ."""
        digest = str(about.get("encoding", "")) if isinstance(about, ConfigRecord) else ""
        if digest and not self._outline.encoding and client not in self.encodings:
            if others := [name for name, theirs in self.encodings.items() if theirs != digest]:
                raise InputError(
                    f"{others[0]} and {client} name or order their classes differently, so their labels may "
                    "be swapped. Give the names as deployment.classes, and provision again."
                )
            self.encodings[client] = digest

    def _config(self, round: Round) -> ConfigRecord:
        config = super()._config(round)
        config["training"] = self.settings.training.model_dump_json()
        config["outline"] = self._outline.model_dump_json()
        config["seed"] = 0  # sites order their batches by it; the run's own seed stays on the server
        return config
