"""What a wrapped strategy is shown of one round's updates, and which step comes of its answer.

Where noise covers the clients' codes, no update may reach a model without it. So a strategy is shown:

- the aggregate under noise, in every reply, if its result follows from that alone, as it must under
  secure sums;
- each update under noise of its own, if nothing is known of it;
- the updates as they are, once it has been seen to take their mean. The engine's mean then stands in for its
  result. If it ever answers otherwise, that round's copies accuse nobody, and it is back to noised updates.
  One that sends riders could make those from the updates, and so gets their mean under noise instead.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from flwr.app import ArrayRecord
from torch import Tensor

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.errors import InputError
from fedwitness.models.running import widened
from fedwitness.server.changes import holds_differences
from fedwitness.server.engine import Engine
from fedwitness.server.rules.base import Decided, Rule, Step, Update
from fedwitness.server.rules.mean import Mean
from fedwitness.server.summed_round import SummedRound
from fedwitness.tensors import State, norm
from fedwitness.wrappers.natures import Nature
from fedwitness.wrappers.relays import Relays
from fedwitness.wrappers.spool import Spool

# Two float32 means of k models differ by less than this share of the model's norm, times the root of k.
SAME_MEAN = 1e-6
NOT_ADDED = (
    "The replies do not hold the weights that were sent: they look like differences or gradients. {} does "
    "not add them to the model as it aggregates, so the round would escape the ledger and the noise. Have "
    "its aggregate_train or aggregate_fit return the new model, or have clients send their trained weights."
)


class Showing:
    """Begins a training round. `shows` says that the app could read the arrays of the replies.

    `trusted` says that it may see updates with no noise on them, and `may_differ` that its replies might hold
    differences. If they do, so does what it is shown.
    """

    def __init__(
        self,
        engine: Engine,
        relays: Relays,
        nature: Nature,
        number: int,
        *,
        shows: bool,
        trusted: bool,
        may_differ: bool,
        has_riders: bool,
    ) -> None:
        self._engine, self._relays, self._nature, self._shows = engine, relays, nature, shows
        self._reference = engine.issuer.reference
        # A median of running statistics would go past a private strategy's noise.
        self._guards_buffers = bounds_of(engine.run).clips_updates and not nature.private
        self._round = engine.begin_training(
            number, None if nature.averages else self._stand_in(), nature.gain, may_differ
        )
        self._noise = self._round.noise if shows else None
        is_summed = shows and isinstance(self._round, SummedRound)  # there is nothing else to show
        self._is_known = is_summed or bool(self._noise and nature.on_aggregate and not nature.averages)
        self._pools = self._is_known or bool(self._noise and trusted and has_riders)
        self._noises_each = bool(self._noise and not (self._pools or nature.clips or trusted))
        self._spool, self._kept = Spool(engine.run.folder), dict[str, ArrayRecord]()
        self._weights: dict[str, float | None] = {}
        self._covered: Step | None = None  # the engine's step, once what it shows of it has had its noise
        self.took_the_mean = False
        if shows:
            self._round.on_update = self._keep

    def arrays(self, clients: Collection[str]) -> dict[str, ArrayRecord]:
        """For each of these accepted replies, the arrays that the strategy is to see in it."""
        self._round.flush()
        if self._round.changes.differences and self._nature.takes_weights:
            raise InputError(NOT_ADDED.format(self._nature.name.removeprefix("flower:")))
        if not self._shows:
            return {client: ArrayRecord() for client in clients}
        shared = State()
        if clients and (self._pools or self._noises_each) and (step := self._round.rule.finish()):
            if self._noise:  # further replies may yet join the rule's own step
                step = replace(step, parameters=dict(step.parameters))
                step = self._round.with_noise(step if self._pools else replace(step, influence=None))
            self._covered = step
            shared = self._model(step.parameters if self._pools else {}, step.buffers)
            shared = shared if self._pools else {name: shared[name] for name in step.buffers}
        elif self._round.covered:
            self._relays.hear_updates(clients)
        return {client: self._arrays_of(client, shared) for client in clients}

    def weight(self, client: str) -> float | None:
        """What the client counts for, if that is not its claim."""
        return self._weights.get(client)

    def conclude(self, model: Callable[[], State], is_its_own: bool) -> None:
        """Fix the round's step, given the strategy's model. Unless `is_its_own`, that is the engine's too."""
        round, nature = self._round, self._nature
        if not (is_its_own and self._shows):
            round.rule = Decided(round.rule.name, self._covered) if self._covered else round.rule
            return
        result, ours = model(), self._covered or round.rule.finish() or Step({}, {})
        changes, buffers = self._changes_in(result), ours.buffers
        is_same = cache(partial(self._is_same, changes, ours.parameters))
        # Only the strategy knows the sign and the scale of differences.
        is_scaled = round.changes.differences and not is_same()
        if is_scaled or (not self._guards_buffers and (nature.private or not self._noise)):
            buffers = {name: self._buffer_change(name, result) for name in buffers}
        theirs = replace(ours, parameters=changes, buffers=buffers, shares={})
        if self._noise and nature.clips and isinstance(mean := round.rule, Mean):
            # Its clip only shortens a term.
            theirs = replace(theirs, influence=mean.term, buffer_influence=mean.buffers.terms)
        elif round.covered and not self._is_known and is_same():
            theirs, self.took_the_mean = replace(ours, buffers=buffers), True
        elif round.covered and not self._is_known:
            self._relays.own_model(round.number)
            theirs = (
                theirs
                if self._noises_each or self._pools
                else replace(theirs, influence=lambda client: math.inf)
            )
        round.rule = Decided(nature.name, theirs)

    def _changes_in(self, result: State) -> State:
        """What the strategy did to the tensors that learn, and to any other frozen one that it moved."""
        changes, reference = self._round.changes, self._reference
        if (
            changes.differences
            and changes.asks_form
            and holds_differences(result, reference, changes.learning)
        ):
            raise InputError(NOT_ADDED.format(self._nature.name.removeprefix("flower:")))
        found = {name: widened(result[name]) - reference[name] for name in changes.learning}
        # Flower's own move these only by noise or by enlarged rounding errors, which nothing would repair.
        for name in () if self._nature.private or self._nature.takes_weights else changes.frozen:
            if name not in found:
                change = {name: widened(result[name]) - reference[name]}
                found |= {} if self._is_same(change, {name: torch.zeros(())}) else change
        changes.thawed = [name for name in changes.frozen if name in found]
        return found

    def _buffer_change(self, name: str, result: State) -> Tensor:
        before = self._reference[name]
        if self._nature.private and not before.is_floating_point():  # it was not shown the clients' counters
            return torch.ones_like(before, dtype=torch.float64)
        return (result[name].double() - before.double()).nan_to_num(0, 0, 0)

    def _stand_in(self) -> Rule:
        if self._nature.robust_rule and bounds_of(self._engine.run).covers:
            return self._nature.robust_rule()
        mean = Mean("median" if self._guards_buffers else "mean")
        mean.name = self._nature.name
        return mean

    def _keep(self, update: Update) -> Update:
        client = update.client
        self._weights[client] = None if update.weight == update.examples else update.weight
        if self._noise and self._nature.private:  # whether it was clipped may steer the strategy's next bound
            self._noise.charge(client, 1)
        if self._noise and self._noises_each:
            # Together these leave the round's noise in an even mean.
            length, scale = norm(update.parameters.values()), math.sqrt(len(self._round.addressed))
            update = replace(
                update,
                parameters=self._noise.cover(dict(update.parameters), [client], lambda _: length, scale),
            )
        if not self._pools:
            # A counter would use up the bound of a strategy that clips.
            shown = {
                n: t
                for n, t in update.buffers.items()
                if not self._nature.private or self._reference[n].is_floating_point()
            }
            model = self._model(update.parameters, {} if self._noises_each else shown)
            self._kept[client] = self._spool.keep(self._engine.as_arrays(model))
        return update

    def _arrays_of(self, client: str, shared: State) -> ArrayRecord:
        # A client that sent a ballot has no arrays of its own.
        arrays = self._kept.pop(client, None) or self._spool.keep(
            self._engine.as_arrays(shared or self._reference)
        )
        if shared and not self._pools:
            arrays.update(self._spool.keep(self._engine.as_arrays(shared)))
        return arrays

    def _model(self, changes: Mapping[str, Tensor], buffer_changes: State) -> State:
        reference = self._reference
        if self._round.changes.differences:
            given = self._engine.run.interface.with_aliases({**changes, **buffer_changes})
            model = {
                n: given[n].to(t.dtype) if n in given else torch.zeros_like(t) for n, t in reference.items()
            }
        else:
            model = self._round.model_with({n: reference[n] + t for n, t in changes.items()}, buffer_changes)
        # NumPy cannot subtract one mask from another, which every server optimiser would try.
        return {name: t.float() if t.dtype == torch.bool else t for name, t in model.items()}

    def _is_same(self, theirs: State, ours: State) -> bool:
        if theirs.keys() != ours.keys():
            return False
        size = norm(self._reference[name] for name in ours) + norm(ours.values())
        coarsest = max(torch.finfo(self._reference[name].dtype).eps for name in ours)
        return (
            norm(theirs[name] - ours[name] for name in ours)
            <= max(SAME_MEAN * math.sqrt(len(self._weights)), coarsest) * size
        )
