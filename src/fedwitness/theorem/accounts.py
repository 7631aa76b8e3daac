"""How much of a copy's holder's replies reached other clients, added up from the ledger.

docs/explanation/threat-model.md proves what an account is worth: a suspect that was made without the
copy scores over mu + t with a chance of at most 2^bits exp(-t^2 / 2).
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from operator import attrgetter

from fedwitness.evidence.entries import Choice, Copy, Disclosure, Relay, Start, Upgrade
from fedwitness.evidence.run_record import RunRecord

Event = Disclosure | Relay


@dataclass(frozen=True)
class Account:
    """What reached others of a client's replies: `mu` under noise, and `bits` in the clear."""

    mu: float = 0.0
    bits: float = 0.0

    def net(self, z: float) -> float:
        """Discount the score `z` to the one that has the same chance where nothing reached others."""
        if not self.mu + self.bits:
            return z
        if not self.mu + self.bits < math.inf:
            return -math.inf
        return math.sqrt(max(0.0, max(0.0, z - math.ceil(self.mu)) ** 2 - self._price))

    def needs(self, threshold: float) -> float:
        """The lowest score whose `net` reaches the threshold."""
        return math.ceil(self.mu) + math.sqrt(threshold**2 + self._price)

    @property
    def _price(self) -> float:
        """In squared scores. As mu depends on the code, each whole m has 1 / ((m+1) (m+2)) of the bound."""
        whole = math.ceil(self.mu)
        return 2 * (self.bits * math.log(2) + math.log((whole + 1) * (whole + 2)))


UNBOUNDED = Account(math.inf)


class Accounts:
    """Adds up copies' accounts. `others` are further runs, in which the same client may have trained on.

    Entries up to the ledger index `since` are not read.
    """

    def __init__(self, evidence: RunRecord, others: Sequence[RunRecord] = (), since: int = -1) -> None:
        self._evidence, self._since = evidence, since
        others = [each for each in others if each is not evidence]
        # A run folder that was copied and resumed twice gives some codes out twice.
        self._forks = [each for each in others if each.start.key_commitment == evidence.start.key_commitment]
        self._others = [Accounts(each) for each in others if each not in self._forks]

    def is_covered(self, copy: Copy) -> bool:
        """Whether noise covers every round of this run from the copy on."""
        return copy.index > self._covered_from

    def whole(self, copy: Copy) -> Account:
        """Add up every reply in which the holder could have used the copy, assuming nothing of it."""
        return self._with_choices(self._replies(copy), copy.index)

    def _replies(self, copy: Copy) -> Account:
        client, events = copy.client, self._after(copy.index)
        if not self.is_covered(copy):
            return UNBOUNDED if self._may_have_shown(copy) else _sum(client, events)
        if self._is_stateless and copy.stage != "release":
            return _sum(client, self._until(events, copy.round), events)
        elsewhere = [each._from_time(client, copy.time) for each in self._others]
        accounts = [_sum(client, events), *elsewhere]
        return Account(math.hypot(*(each.mu for each in accounts)), sum(each.bits for each in accounts))

    def own_round(self, copy: Copy) -> Account:
        """Add up the holder's reply to a training copy, or its replies up to the next that it trains for.

        It assumes that neither the holder nor the app carries more from there into later rounds.
        """
        if self._evidence.settings.aggregation.own_rule:  # to carry updates on may be its very method
            return self.whole(copy)
        if copy.stage == "train":
            return self.of_round(copy.client, copy.round, copy.index)
        later = (each for each in self._after(copy.index) if isinstance(each, Disclosure))
        last = next((each.round for each in later if copy.client in each.mu), copy.round)
        return self.of_round(copy.client, last, copy.index)

    def of_round(self, client: str, round: int, after: int) -> Account:
        """Add up the client's replies from the ledger index `after` to the end of that round."""
        events = self._after(after)
        passing = [each for each in events if not _is_own_model(each) or each.round <= round + 1]
        return self._with_choices(_sum(client, self._until(events, round), passing), after)

    def relayed(self, copy: Copy) -> Account:
        """What an app passed on of the holder's replies in the copy's round, beside the model."""
        return Account(0, self.of_round(copy.client, copy.round, copy.index).bits)

    def _with_choices(self, account: Account, after: int) -> Account:
        """Add the bits by which figures that clients reported after that index chose models to release."""
        chosen = sum(each.bits for each in self._evidence.of_kind(Choice) if after < each.until)
        return Account(account.mu, account.bits + chosen)

    def _until(self, events: Sequence[Event], round: int) -> list[Event]:
        if self._forks:
            return [each for each in events if each.round <= round]
        return list(takewhile(lambda each: each.round <= round, events))

    def _after(self, index: int) -> list[Event]:
        return self._events[bisect_right(self._events, index, key=attrgetter("index")) :]

    def _from_time(self, client: str, time: str) -> Account:
        later = [copy for copy in self._evidence.copies.where(client=client) if copy.time >= time]
        if any(copy.stage != "release" and not self.is_covered(copy) for copy in later):
            return UNBOUNDED
        return _sum(client, [each for each in self._events if each.time >= time])

    def _may_have_shown(self, copy: Copy) -> bool:
        """Whether, where no noise covers it, a reply to the copy could have gone into a model."""
        if copy.stage == "train" or (copy.stage == "evaluate" and hides_relays(self._evidence, copy)):
            return True
        if copy.stage == "evaluate" and self._last_training > copy.index:
            return True
        rounds = takewhile(lambda each: each.index > copy.index, reversed(self._evidence.checkpoints))
        if any(part.client == copy.client for each in rounds for part in each.contributions):
            return True  # it was released in mid-round, and its holder replied to an earlier copy
        runs = [self._evidence, *self._forks]
        later = [c for run in runs for c in run.copies.where(client=copy.client) if c.index > copy.index]
        elsewhere = (each._from_time(copy.client, copy.time) for each in self._others)
        return any(each.stage != "release" for each in later) or any(each != Account() for each in elsewhere)

    def _recent(self, entries: Sequence[Event]) -> Iterable[Event]:
        return takewhile(lambda each: each.index > self._since, reversed(entries))

    @cached_property
    def _events(self) -> list[Event]:
        events: dict[tuple[int, str], Event] = {}
        for run in (self._evidence, *self._forks):
            made = (
                Relay(index=c.index, time=c.time, round=c.round, passed=None)
                for c in run.checkpoints.where(rule="external")
            )
            entries = [*self._recent(run.of_kind(Disclosure)), *self._recent(run.of_kind(Relay))]
            events |= {(each.index, each.previous): each for each in (*made, *entries)}
        return [events[key] for key in sorted(events)]

    @cached_property
    def _covered_from(self) -> float:
        rules = [self._evidence.start, *self._evidence.of_kind(Upgrade)][-1]
        assert isinstance(rules, Start | Upgrade)
        bare = (each.index for each in self._evidence.checkpoints.where(covered=False) if each.finishes_round)
        return max([rules.index, *bare]) if rules.bounds.covers else math.inf

    @cached_property
    def _is_stateless(self) -> bool:
        """Whether a copy reaches others in its own round alone. A user's own rule may remember any reply."""
        settings = self._evidence.settings
        return not settings.aggregation.own_rule and (
            not self._evidence.wrapped or settings.watermark.stateless_clients
        )

    @cached_property
    def _last_training(self) -> int:
        return next((copy.index for copy in reversed(self._evidence.copies) if copy.stage == "train"), -1)


def hides_relays(evidence: RunRecord, copy: Copy) -> bool:
    """Whether an app may have passed on replies to the copy, in a format that keeps no record of that."""
    if evidence.start.format > 2 or any(each.index < copy.index for each in evidence.of_kind(Upgrade)):
        return False
    is_ours = evidence.simulated or any(each.public_key for each in evidence.clients.values())
    return evidence.wrapped or (evidence.start.format == 1 and not is_ours)


def _is_own_model(event: Event) -> bool:
    return isinstance(event, Relay) and event.passed is None


def _sum(client: str, replies: Sequence[Event], passing: Sequence[Event] | None = None) -> Account:
    """What an app relays is no more than it heard of the client, nor than it passed on afterwards."""
    disclosures = [each for each in replies if isinstance(each, Disclosure)]
    mu = math.hypot(*(each.mu.get(client, 0.0) for each in disclosures))
    bits = sum(each.bits.get(client, 0) for each in disclosures)
    hearings = [each for each in replies if isinstance(each, Relay) and client in each.heard]
    if not hearings:
        return Account(mu, bits)
    later = (e for e in (replies if passing is None else passing) if e.index > hearings[0].index)
    passed = _total(each.passed for each in later if isinstance(each, Relay))
    return Account(mu, bits + 1 + min(_total(each.heard[client] for each in hearings), passed))


def _total(amounts: Iterable[int | None]) -> float:
    return sum(math.inf if each is None else each for each in amounts)
