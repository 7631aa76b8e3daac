"""The riders of clients' replies, which could take one client's code to another.

Where the app sends out arrays of their shape, they are clipped and noised as updates are. It hears all others
as they came, and they count as bits.
"""

import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import torch
from flwr.app import ArrayRecord

from fedwitness.defences.clipping import AUTO_UPDATE_MULTIPLE, VOTE_BITS, clip, typical_norm
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.flower.records import from_record, to_record
from fedwitness.models.running import widened
from fedwitness.server.engine import Engine
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.mean import Mean
from fedwitness.server.screening import BadReply, Misfit
from fedwitness.tensors import State, norm
from fedwitness.wrappers.relays import Relays
from fedwitness.wrappers.rider_totals import Totals, added
from fedwitness.wrappers.spool import Spool

Form = frozenset[tuple[str, torch.Size]]

# Training does not repair a control's noise, so it gets only enough to keep mu under this share of the score.
MOST_OF_SCORE, MOST_HALVINGS, LEVEL_BITS = 0.5, 3, 2

logger = logging.getLogger(__name__)


class RiderReplies:
    """The riders of one training round's replies. `sent` has those that went out.

    If `pools`, the strategy only takes their mean, which needs less noise than each one would.
    """

    def __init__(self, engine: Engine, relays: Relays, sent: State, totals: Totals, pools: bool) -> None:
        self._round, self._relays, self._sent, self._pools = engine.training, relays, sent, pools
        self._bounds, self._spool = bounds_of(engine.run), Spool(engine.run.folder)
        self._noise = self._round.noise if sent else None
        self._totals = totals if self._noise and not pools else Totals(engine.run.folder, allowed=False)
        self._totals.begin(sent)
        self._given: dict[str, ArrayRecord] = {}
        self._covered: dict[str, list[str]] = {}  # the keys that get noise
        self._signed: dict[str, set[str]] = {}  # of those, the ones with a negative value
        self._norms: dict[str, float] = {}

    def take(self, client: str, riders: ArrayRecord) -> None:
        """Keep a reply's riders until they are shown, or raise BadReply."""
        try:
            tensors = from_record(riders)
        except ValueError as error:
            raise BadReply(str(error)) from error
        shapes, sent = ({key: t.shape for key, t in each.items()} for each in (tensors, self._sent))
        if self._pools and (shapes != sent or any(map(torch.is_complex, tensors.values()))):
            raise Misfit("the arrays beside the model are not real, or not of the names and shapes sent")
        self._given[client] = self._spool.keep(riders)
        self._covered[client] = covered = [
            key
            for key, tensor in tensors.items()
            if self._pools or (tensor.is_floating_point() and tensor.shape in sent.values())
        ]
        changes = self._changes(client, _as_floats({key: tensors[key] for key in covered}))
        self._norms[client] = norm(changes.values())
        if not self._norms[client] < math.inf:
            raise BadReply("an array beside the model holds NaN or infinity")
        self._signed[client] = {key for key, each in added(changes, self._sent).items() if (each < 0).any()}
        news = {
            key: str(shapes[key]) if key in covered else tensor
            for key, tensor in tensors.items()
            if key not in covered or shapes[key] != sent.get(key)
        }
        if news or list(shapes) != list(sent):
            self._relays.hear(client, "riders", [news, list(shapes)])

    def shown(self, clients: Collection[str]) -> dict[str, ArrayRecord]:
        """For each of these accepted replies, the riders that the strategy is to see in it."""
        round, weights = self._round, self._round.flush().weights
        typical, update = (
            self._bounds.vote(typical_norm(norms))
            for norms in ([self._norms[c] for c in clients], [round.accepted[c].norm or 0 for c in clients])
        )
        bound = AUTO_UPDATE_MULTIPLE * typical if self._bounds.clips_updates else None
        # Riders have units of their own. Their most noise is to their size as the weights' is to an update.
        unit = typical / update if typical and update else 1.0
        unit *= 1 if self._pools else math.sqrt(len(round.addressed))  # as much is then left in an even mean
        signed = {key for client in clients for key in self._signed[client]}
        means = defaultdict[Form, Mean](Mean)
        for client in clients:
            changes, _ = clip(self._changes(client, self._replied(client)), bound)
            means[_form(changes)].add(Update(client, 0, weights[client], changes, {}))
            if self._noise:  # beside votes and level: whether it has the usual form, its stand-in, and signs
                signs = 1 + len(changes) * bool(changes.keys() - signed)
                self._noise.charge(client, 2 * VOTE_BITS + LEVEL_BITS + 2 + signs)
        for step in filter(None, (mean.finish() for mean in means.values())):
            for group, replied, changes in self._noised(step, bound, unit):
                # Noise must not take a second moment, or a count, below zero.
                values = {
                    key: t if key in signed else t.abs() for key, t in added(changes, self._sent).items()
                }
                arrays = self._spool.keep(to_record(self._totals.to_show(group[0], replied, values)))
                for client in group:
                    self._given[client].update(arrays)
        if self._noise:
            self._noise.settle()
        return self._without_strays({client: self._given.pop(client) for client in clients})

    def _noised(
        self, mean: Step, bound: float | None, unit: float
    ) -> Iterator[tuple[list[str], State, State]]:
        """Yield groups of clients, with what a lone one replied, and the changes to show for them."""
        assert mean.influence
        # One that is shown alone counts whole, and not by its share of the mean.
        lengths = {c: mean.influence(c) / (1 if self._pools else share) for c, share in mean.shares.items()}
        noise = self._noise
        scale = unit * self._needed(lengths, noise.sigma * unit) if noise else 0.0
        for group in [[*lengths]] if self._pools else [[client] for client in lengths]:
            replied = {} if self._pools else self._replied(group[0])
            changes = mean.parameters if self._pools else clip(self._changes(group[0], replied), bound)[0]
            yield (
                group,
                replied,
                noise.cover(changes, group, lengths.__getitem__, scale) if noise else changes,
            )

    def _needed(self, influences: dict[str, float], sigma: float) -> float:
        """The least share of the noise `sigma`, a power of two, under which most clients' models trace."""
        scores = {client: self._round.accepted[client].score or 0 for client in influences}
        needed = statistics.median_high(
            each / (sigma * MOST_OF_SCORE * scores[c]) if scores[c] else 1 for c, each in influences.items()
        )
        return next((2.0**-k for k in range(MOST_HALVINGS, 0, -1) if needed <= 2.0**-k), 1.0)

    def _replied(self, client: str) -> State:
        return _as_floats(from_record({key: self._given[client][key] for key in self._covered[client]}))

    def _changes(self, client: str, replied: State) -> State:
        """What is to be clipped and noised of the reply, less what was sent."""
        return added(self._totals.to_noise(client, replied), self._sent, -1)

    def _without_strays(self, shown: dict[str, ArrayRecord]) -> dict[str, ArrayRecord]:
        """One client must not stop a strategy with an array that it does not expect."""
        counts = Counter(key for riders in shown.values() for key in riders)
        strays = {key for key, n in counts.items() if 2 * n <= len(shown) and key not in self._sent}
        for client, riders in shown.items():
            for key in strays & riders.keys():
                logger.warning(
                    "round %d: left out the stray array %.80r of %s", self._round.number, key, client
                )
                del riders[key]
        return shown


def _as_floats(tensors: State) -> State:
    return {key: widened(t) if t.is_floating_point() else t.float() for key, t in tensors.items()}


def _form(tensors: State) -> Form:
    return frozenset((key, tensor.shape) for key, tensor in tensors.items())
