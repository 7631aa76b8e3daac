"""The riders of clients' replies, which could take one client's code to another.

Where the app sends out arrays of their shape, they are clipped and noised as updates are. It hears all others
as they came, and they count as bits.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from flwr.app import Array, ArrayRecord

from fedwitness.defences.clipping import AUTO_UPDATE_MULTIPLE, VOTE_BITS, clip, typical_norm
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.flower.records import from_record, to_record
from fedwitness.models.running import widened
from fedwitness.server.engine import Engine
from fedwitness.server.noise import Noise
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.mean import Mean
from fedwitness.server.screening import BadReply, Misfit
from fedwitness.tensors import State, norm
from fedwitness.wrappers.relays import Relays
from fedwitness.wrappers.spool import Spool

Form = frozenset[tuple[str, torch.Size]]

logger = logging.getLogger(__name__)


class RiderReplies:
    """The riders of one training round's replies. `sent` has those that went out.

    If `pools`, the strategy only takes their mean, which needs less noise than each one would.
    """

    def __init__(self, engine: Engine, relays: Relays, sent: State, pools: bool) -> None:
        self._round, self._relays, self._sent, self._pools = engine.training, relays, sent, pools
        self._bounds, self._spool = bounds_of(engine.run), Spool(engine.run.folder)
        self._given: dict[str, ArrayRecord] = {}
        self._covered: dict[str, list[str]] = {}  # the keys that get noise
        self._norms: dict[str, float] = {}
        self._signed: dict[str, set[str]] = {}  # of those, the ones with a negative value

    def take(self, client: str, riders: ArrayRecord) -> None:
        """Keep a reply's riders until they are shown, or raise BadReply."""
        try:
            tensors = from_record(riders)
        except ValueError as error:
            raise BadReply(str(error)) from error
        shapes, sent = ({key: t.shape for key, t in each.items()} for each in (tensors, self._sent))
        if self._pools and shapes != sent:
            raise Misfit("the arrays beside the model are not of the names and shapes that were sent")
        covered = {
            key: tensor
            for key, tensor in tensors.items()
            if self._pools or (tensor.is_floating_point() and tensor.shape in sent.values())
        }
        if any(tensor.is_complex() for tensor in covered.values()):
            raise Misfit("an array beside the model is complex")
        self._norms[client] = norm(self._changes(covered).values())
        if not self._norms[client] < math.inf:
            raise BadReply("an array beside the model holds NaN or infinity")
        self._given[client], self._covered[client] = self._spool.keep(riders), list(covered)
        self._signed[client] = {key for key, tensor in covered.items() if (tensor < 0).any()}
        news = {
            key: str(shapes[key]) if key in covered else tensor
            for key, tensor in tensors.items()
            if key not in covered or shapes[key] != sent.get(key)
        }
        if news or list(shapes) != list(sent):
            self._relays.hear(client, "riders", [news, list(shapes)])

    def shown(self, clients: Collection[str]) -> dict[str, ArrayRecord]:
        """For each of these accepted replies, the riders that the strategy is to see in it."""
        round, noise = self._round, self._round.noise if self._sent else None
        typical, update = (
            self._bounds.vote(typical_norm(norms))
            for norms in ([self._norms[c] for c in clients], [round.accepted[c].norm or 0 for c in clients])
        )
        bound = AUTO_UPDATE_MULTIPLE * typical if self._bounds.clips_updates else None
        # Riders have units of their own, so their noise is to their size as the weights' is to an update.
        unit = typical / update if typical and update else 1.0
        signed, weights = {key for c in clients for key in self._signed[c]}, round.flush().weights
        means = defaultdict[Form, Mean](Mean)
        for client in clients:
            changes = self._clipped(client, bound)
            means[_form(changes)].add(Update(client, 0, weights[client], changes, {}))
            if noise:  # its two votes, whether it has the usual form, its stand-in, and the arrays' signs
                noise.charge(client, 2 * VOTE_BITS + 3 + len(changes) * bool(changes.keys() - signed))
        shown = {}
        for step in filter(None, (mean.finish() for mean in means.values())):
            for group, changes in self._noised(step, bound, noise, unit):
                arrays = self._arrays(changes, signed)
                shown |= {client: _record({**self._given[client], **arrays}) for client in group}
        if noise:
            noise.settle()
        return self._without_strays(shown)

    def _noised(
        self, step: Step, bound: float | None, noise: Noise | None, unit: float
    ) -> Iterator[tuple[Collection[str], State]]:
        """Yield groups of clients with the changes to show for them, given the mean of their own."""
        influence, clients = step.influence, step.shares
        assert influence
        if self._pools:
            yield (
                clients,
                noise.cover(step.parameters, clients, influence, unit) if noise else step.parameters,
            )
            return
        scale = unit * math.sqrt(len(self._round.addressed))  # together they leave `unit` in an even mean
        for client in clients:
            changes = self._clipped(client, bound)
            if noise:
                changes = noise.cover(changes, [client], lambda c: influence(c) / clients[c], scale)
            yield [client], changes

    def _clipped(self, client: str, bound: float | None) -> State:
        covered = _record({key: self._given[client][key] for key in self._covered[client]})
        return clip(self._changes(from_record(covered)), bound)[0]

    def _changes(self, tensors: State) -> State:
        real = {key: widened(t) if t.is_floating_point() else t.float() for key, t in tensors.items()}
        return {key: tensor - self._base(key, tensor) for key, tensor in real.items()}

    def _base(self, key: str, like: torch.Tensor) -> torch.Tensor | float:
        sent = self._sent.get(key)
        fits = sent is not None and sent.shape == like.shape and not sent.is_complex()
        return sent.to(like.dtype) if sent is not None and fits else 0.0

    def _arrays(self, changes: State, signed: set[str]) -> ArrayRecord:
        """Noise must not take a second moment, or a count, below zero."""
        values = {key: change + self._base(key, change) for key, change in changes.items()}
        return self._spool.keep(to_record({k: t if k in signed else t.abs() for k, t in values.items()}))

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


def _form(tensors: State) -> Form:
    return frozenset((key, tensor.shape) for key, tensor in tensors.items())


def _record(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Filled afterwards, since the constructor would read each array back from the disk."""
    record = ArrayRecord()
    record.update(arrays)
    return record
