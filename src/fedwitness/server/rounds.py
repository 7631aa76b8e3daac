"""The copies of one stage of one round, apart from any transport."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor

from fedwitness.defences.notices import Topic, cut_claim, holders_that_train, release_advice
from fedwitness.defences.recorded_rules import metric_weights
from fedwitness.evidence.entries import Drop, Stage
from fedwitness.evidence.evaluations import Scores
from fedwitness.server.costs import Costs
from fedwitness.server.held_copies import HeldCopies
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State, size_in_bytes

MAX_REASON_LENGTH = 300  # an exception's first lines; a client must not be able to swell the ledger

logger = logging.getLogger(__name__)
_warned_of_groups: dict[Path, set[Topic]] = defaultdict(set)  # a run's groups share one log


class Round:
    """Tracks the copies, drops and scores of one stage. `TrainingRound` adds the updates."""

    keeps_copies = False  # until their replies arrive. Only an update is taken against its copy.

    def __init__(self, issuer: Issuer, number: int, stage: Stage) -> None:
        self.issuer, self.number, self.stage = issuer, number, stage
        self.costs = Costs()
        self.dropped: dict[str, str] = {}
        self.misfits: set[str] = set()  # of those, the ones whose reply does not go with the model
        self.scores: dict[str, Scores] = {}  # what clients report of their copies
        self._outstanding = HeldCopies(issuer.run.folder)
        self.addressed: set[str] = set()
        self.request: dict[str, int | float] = {}  # further settings for the clients
        if stage == "train" and (holders := holders_that_train(issuer.run)):
            self._warn_once(("release", ",".join(holders)), release_advice(issuer.run, holders))

    def claim(self, client: str) -> bool:
        """Reserve the name, or return False if it is taken: two holders of a copy could not be told apart."""
        fresh = client not in self.addressed
        self.addressed.add(client)
        return fresh

    def copy_for(self, client: str) -> State:
        """Issue the client's copy, and await its reply."""
        with self.costs.spent("marking"):
            copy = self.issuer.issue(client, self.number, self.stage)
            self._outstanding.put(client, copy if self.keeps_copies else {}, self.issuer.reference)
        self.costs.moved(client, sent=size_in_bytes(copy))
        return copy

    def request_of(self, client: str) -> Mapping[str, int | float | str]:
        """Give the further settings that go with the client's copy."""
        return self.request

    def settle(self, client: str) -> Mapping[str, Tensor]:
        """Give what was kept of the client's copy, and forget it: only one reply to it counts."""
        return self._outstanding.take(client)

    @property
    def outstanding(self) -> Collection[str]:
        """The clients that hold a copy, and have neither been answered for nor dropped."""
        return self._outstanding.clients

    def drop(self, client: str, reason: str) -> None:
        """Record that the client's reply does not count, and why."""
        self._outstanding.forget(client)
        # The reason may quote a client, so it is kept short and to one line.
        reason = "".join(c if c.isprintable() else " " for c in reason[:MAX_REASON_LENGTH])
        self.dropped[client] = reason
        self.issuer.run.record(Drop(client=client, round=self.number, stage=self.stage, reason=reason))
        logger.warning("round %d: dropped the reply of %s: %s", self.number, client, reason)

    def drop_unanswered(self) -> None:
        for client in list(self.outstanding):
            self.drop(client, "no reply arrived")

    def metric_weights(self, claims: Mapping[str, int]) -> dict[str, int]:
        """The counts to give Flower with the clients' metrics, so that no claim can own their mean."""
        weights = metric_weights(self.issuer.run, claims)
        for client, claim in claims.items():
            if weights[client] != claim:
                text = f"{cut_claim(client, claim, weights[client])} in the round's {self.stage} metrics."
                self._warn_once((f"{self.stage} metrics", client), text)
        return weights

    def _warn_once(self, topic: Topic, text: str) -> None:
        """Most hold for every round, and would bury the progress. `status` has the latest of each."""
        run = self.issuer.run
        warned = (
            _warned_of_groups[run.folder.parent] if run.settings.clients.groups > 1 else self.issuer.warned
        )
        if topic not in warned:
            warned.add(topic)
            logger.warning("round %d: %s", self.number, text)
