"""The server's side of a round's two secure sums: whom to ask for each step, and who has dropped out."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedwitness.flower.records import from_record
from fedwitness.secure.masks import Blocks
from fedwitness.secure.messages import (
    KEY,
    SUMS,
    Mask,
    Offer,
    Revealed,
    Roll,
    Share,
    Shared,
    Sum,
    Unmask,
    Wire,
    text_in,
)
from fedwitness.secure.protocol import Collector
from fedwitness.secure.terms import LABEL, METRIC_WORD, WORD
from fedwitness.server.exchange import MIN_WINDOW, NO_REPLY, exchange, failure_in
from fedwitness.server.summed_round import IMPOSSIBLE

# A site's work grows with its peers, so a round of twice this many sites is split into cohorts.
COHORT = 20

# Sends each client its step, and yields each one's answer, or the reason why there is none.
Ask = Callable[[Mapping[str, Wire]], Iterator[tuple[str, RecordDict | str]]]


@dataclass(frozen=True)
class Line:
    """Puts a step to clients over a grid. `nodes` has each one's node id and type of training message."""

    grid: Grid
    nodes: Mapping[str, tuple[int, str]]
    round: int
    timeout: float | None = None
    window: int = MIN_WINDOW
    sleep: Callable[[float], None] = time.sleep

    def __call__(self, steps: Mapping[str, Wire]) -> Iterator[tuple[str, RecordDict | str]]:
        awaited = {
            client: Message(
                step.as_content(), *self.nodes[client], ttl=self.timeout, group_id=str(self.round)
            )
            for client, step in steps.items()
        }
        for reply in exchange(self.grid, [*awaited.values()], self.timeout, self.window, self.sleep):
            answered = reply.metadata.reply_to_message_id
            client = next(each for each, sent in awaited.items() if sent.metadata.message_id == answered)
            yield client, failure_in(reply, awaited.pop(client).metadata) or reply.content
        yield from dict.fromkeys(awaited, NO_REPLY).items()


@dataclass(frozen=True)
class Cohort:
    """Sites that mask against each other."""

    clients: list[str]  # by seat
    collectors: dict[Sum, Collector]


class SecureSums:
    """Runs a round's sums among the clients that made `offers`. Each sum has at least `min_sites` terms.

    `drop` is told of each client that leaves. `check` comes before each step, and may raise to end the round.
    """

    def __init__(
        self,
        offers: Mapping[str, Offer],
        min_sites: int,
        ask: Ask,
        drop: Callable[[str, str], None],
        check: Callable[[], None],
    ) -> None:
        self._ask, self._report, self._check = ask, drop, check
        self.present = set(offers)
        self._cohorts, self._places = list[Cohort](), dict[str, tuple[Cohort, int]]()
        for client in sorted(offers, key=lambda each: -offers[each].min_sites):
            if (needed := max(min_sites, offers[client].min_sites)) > len(self.present):
                self._drop(client, f"it needs a secure sum of {needed} sites, and there are too few")
        least = max([min_sites, *(offers[client].min_sites for client in self.present)])
        clients, count = sorted(self.present), max(1, len(self.present) // max(COHORT, 2 * least))
        for members in filter(None, (clients[first::count] for first in range(count))):
            threshold = max(least, len(members) // 2 + 1)
            rolls = {n: Roll(keys=[offers[c].keys[n] for c in members], threshold=threshold) for n in SUMS}
            self._cohorts.append(Cohort(members, {name: Collector(roll) for name, roll in rolls.items()}))
            self._places |= {client: (self._cohorts[-1], seat) for seat, client in enumerate(members)}

    def share(self) -> None:
        """Have the sites share their secrets."""

        def take(client: str, content: RecordDict) -> None:
            cohort, seat = self._places[client]
            for name, sealed in Shared.model_validate_json(text_in(content) or "").sealed.items():
                cohort.collectors[name].take_sealed(seat, sealed)

        steps: dict[str, Wire] = {}
        for cohort in self._cohorts:
            rolls = {name: collector.roll for name, collector in cohort.collectors.items()}
            steps |= dict.fromkeys(cohort.clients, Share(rolls=rolls))
        self._step("shared its keys", steps, take)

    def totals(
        self,
        name: Sum,
        sizes: Mapping[str, int],
        order: Callable[[str], Mapping[str, object]],
        is_possible: Callable[[Collection[str], Blocks], bool],
    ) -> Iterator[tuple[list[str], Blocks]]:
        """Yield each cohort's summed clients and their sum, which has blocks of these `sizes`.

        `order` gives the further fields of a client's `Mask`. A sum is left out unless it `is_possible`.
        """
        for cohort in self._cohorts:
            cohort.collectors[name].begin_masking(self._seats(cohort))
        masks = {}
        for client in sorted(self.present):
            cohort, seat = self._places[client]
            sealed = cohort.collectors[name].sealed_for(seat)
            masks[client] = Mask.model_validate({"sum": name, "sealed": sealed, **order(client)})
        self._step(f"masked its term of the {name}", masks, partial(self._take_term, name, sizes))
        self._unmask(name)
        for cohort in self._cohorts:
            collector = cohort.collectors[name]
            if self._seats(cohort):
                summed = [cohort.clients[seat] for seat in sorted(collector.summed)]
                try:
                    if not is_possible(summed, total := collector.total()):
                        raise ValueError(IMPOSSIBLE)
                except ValueError as error:
                    self._drop_cohort(cohort, f"the secure sum of the {name} is lost: {error}")
                else:
                    yield summed, total

    def _take_term(self, name: Sum, sizes: Mapping[str, int], client: str, content: RecordDict) -> None:
        arrays = content.array_records.get(KEY, ArrayRecord())
        term = {label: words.numpy() for label, words in from_record(arrays).items()}
        if not all(n in term and (term[n].dtype, term[n].shape) == (WORD, (s,)) for n, s in sizes.items()):
            raise ValueError("it does not go with the model")
        for label in term.keys() - sizes.keys():
            LABEL.validate_json(label)
            if term[label].dtype != METRIC_WORD or term[label].ndim != 1 or not term[label].size:
                raise ValueError("a metric is malformed")
        cohort, seat = self._places[client]
        cohort.collectors[name].add(seat, term)

    def _unmask(self, name: Sum) -> None:
        def take(client: str, content: RecordDict) -> None:
            cohort, seat = self._places[client]
            shares = Revealed.model_validate_json(text_in(content) or "").shares
            cohort.collectors[name].take_shares(seat, shares)

        steps = {
            client: Unmask(sum=name, summed=self._places[client][0].collectors[name].summed)
            for client in sorted(self.present)
        }
        # An update that has arrived is in the sum, whether or not its site helps to unmask that.
        self._step(f"helped to unmask the {name}", steps, take, drops=name != SUMS[-1])

    def _step(
        self,
        what: str,
        steps: Mapping[str, Wire],
        take: Callable[[str, RecordDict], None],
        drops: bool = True,
    ) -> None:
        self._check()
        for client, answer in self._ask(steps):
            failure = answer if isinstance(answer, str) else _failure_of(partial(take, client, answer))
            if failure and drops:
                self._drop(client, f"it left the secure sum before it had {what}: {failure}")
        for cohort in self._cohorts:
            needed = cohort.collectors[SUMS[0]].roll.threshold
            if (count := len(self._seats(cohort))) < needed:
                self._drop_cohort(cohort, f"the secure sum has {count} of the {needed} sites that it needs")

    def _seats(self, cohort: Cohort) -> list[int]:
        return [seat for seat, client in enumerate(cohort.clients) if client in self.present]

    def _drop_cohort(self, cohort: Cohort, reason: str) -> None:
        for seat in self._seats(cohort):
            self._drop(cohort.clients[seat], reason)

    def _drop(self, client: str, reason: str) -> None:
        self.present.remove(client)
        self._report(client, reason)


def _failure_of(take: Callable[[], None]) -> str | None:
    try:
        take()
    except ValueError as error:
        return f"its answer is malformed: {str(error).splitlines()[0]}"
    return None
