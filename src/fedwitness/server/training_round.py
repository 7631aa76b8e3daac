"""A round of training, apart from any transport: screen and clip replies, aggregate, add noise, commit."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from pydantic import JsonValue
from torch import Tensor

from fedwitness.defences.clipping import clip, shrunk
from fedwitness.defences.notices import NO_NOISE, margin_notice, notices_of
from fedwitness.defences.private_sites import may_follow_sites, noise_to_trace
from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Contribution, Disclosure
from fedwitness.privacy import ballots
from fedwitness.randomness import gaussian_noise
from fedwitness.server.backlog import Backlog
from fedwitness.server.budget import check_rule
from fedwitness.server.changes import Changes
from fedwitness.server.issuer import Issuer
from fedwitness.server.limits import Applied, Limits
from fedwitness.server.noise import LEVEL_BITS, Noise, calibrated_noise
from fedwitness.server.output_kind import FACT, holds_class_scores, shows_softmax
from fedwitness.server.rounds import Round
from fedwitness.server.rules.base import Decided, Rule, Step, Update
from fedwitness.server.rules.topagg import TopAgg
from fedwitness.server.screening import BadReply, screen_examples
from fedwitness.tensors import State, norm, parts_of, size_in_bytes, tied_names
from fedwitness.theorem.outlook import expected_score
from fedwitness.watermark.coverage import coverage, coverage_warning

# Whether the reply was taken, and which of two stand-ins its influence was measured from.
REPLY_BITS = 2
PIECEMEAL = (
    "the app pulls its replies a few at a time, so each update is clipped and weighed against only those "
    "that came before it. An early attacker can escape both. Use send_and_receive, or set "
    "aggregation.update_clip and aggregation.sizes."
)

logger = logging.getLogger(__name__)


class TrainingRound(Round):
    """Turns one round's replies into the next model.

    `gain` is how many times the rule enlarges noise that it is given, as a server's momentum does.
    `may_differ` says that the replies might hold differences or gradients, and not weights. `keys` has each
    tensor's key in messages, for a round that names tensors to its clients.
    """

    keeps_copies = True
    can_cover = True  # whether noise could hide the clients' codes in this kind of round

    def __init__(
        self,
        issuer: Issuer,
        number: int,
        rule: Rule,
        gain: float = 1.0,
        may_differ: bool = False,
        keys: Mapping[str, str] = {},
    ) -> None:
        super().__init__(issuer, number, "train")
        check_rule(issuer.run, rule.name)
        self.rule, self._run, self._gain, self._bounds = rule, issuer.run, gain, bounds_of(issuer.run)
        if isinstance(rule, TopAgg):
            self.request = rule.request
        self.metrics: dict[str, float] = {}  # further figures for the round's line of metrics
        self.on_update: Callable[[Update], Update] = lambda update: update  # gives what the rule is to get
        self.piecemeal = False  # some updates were clipped and weighed before others had arrived
        self.covered = self._bounds.covers and issuer.marks(number, "train")
        self._flushed, self._widest, self._least_noise = False, 0.0, 0.0
        self._is_classifier, self._facts = holds_class_scores(self._run), dict[str, JsonValue]()
        self._softmax: list[bool] = []  # each update's sign of class scores, while that is unknown
        self.accepted: dict[str, Contribution] = {}
        self.epsilons: dict[str, float] = {}  # of the sites that say they train under a budget of their own
        self._limits = Limits(self._run, number, issuer.standings.before())
        self._backlog = Backlog(self._run.folder)
        self.changes = Changes(issuer, may_differ)

    def announce(self) -> None:
        """Say how the run marks and aggregates, before a process's first round."""
        if layout := self._run.layout:
            self._say(coverage(layout, self._run.interface))
            if warning := coverage_warning(layout):
                logger.warning("%s", warning)
            if self._run.settings.watermark.has_code and self.can_cover and not self._bounds.covers:
                logger.warning("%s", NO_NOISE)

    def _say(self, text: str) -> None:
        """Print it, since a log's INFO lines are usually off. Of a run's groups, only the first does."""
        if not self._run.settings.clients.group:
            print(f"fedwitness: {text}", file=sys.stderr)

    @cached_property
    def noise(self) -> Noise | None:
        """What hides the clients' codes. None without it, and in a private run, whose rule adds its own."""
        if not self.covered or self._run.settings.privacy:
            return None
        return Noise(self._run, self.number, *self._level())

    def _level(self) -> tuple[float, float]:
        """The noise's deviation, and its effect on the outputs."""
        is_classifier = bool(self._is_classifier)
        sensitivity = self.issuer.sensitivity(is_classifier)
        if not self._bounds.noise_calibrated:
            return self._bounds.noise, self._bounds.noise * sensitivity
        sigma = max(calibrated_noise(self._run, sensitivity, is_classifier, self._gain), self._least_noise)
        return sigma, sigma * sensitivity * self._gain

    def _set_level_again(self, bits: int) -> None:
        """Fit the noise to what the replies have shown, and charge each of them the `bits` that it took."""
        if self.noise:
            self.noise.sigma, self.noise.effect = self._level()
            for client in self.accepted:
                self.noise.charge(client, bits)

    @property
    def _observes_outputs(self) -> bool:
        return self._is_classifier is None and self._bounds.noise_calibrated and self.noise is not None

    def _observe_outputs(self) -> None:
        """Let most of a run's first updates show whether its outputs are class scores, and set the noise.

        Their sum would let one padded update lower everyone's noise.
        """
        if self._observes_outputs:
            self._is_classifier = self._facts[FACT] = 2 * sum(self._softmax) > len(self._softmax)
            self._set_level_again(bits=1)

    def _suit_private_sites(self, step: Step, applied: Applied) -> None:
        """Raise the noise as far as private sites' copies need, by rounded norms whose bits are paid."""
        if not (self.noise and may_follow_sites(self._run, self.number)):
            return
        influences = []
        for client, share in step.shares.items():
            self.noise.charge(client, 1)  # whether it says that it is private
            if client in self.epsilons:
                length, clip = self.accepted[client].norm, applied.clips.get(client, applied.update_clip)
                rounded = math.inf if length is None else self._bounds.vote(length)  # a sum shows only clips
                influences.append(share * min(rounded, clip or rounded))
        untouched = expected_score(self._run, defaultdict(float))
        self._least_noise = noise_to_trace(influences, self._bounds.parameters, untouched)
        self.noise.sigma, self.noise.effect = self._level()

    def accept(
        self, client: str, reply: Mapping[str, Tensor], examples: object, counted: bool = True
    ) -> None:
        """As `absorb`, for a caller that still needs the reply."""
        self.absorb(client, {name: tensor.clone() for name, tensor in reply.items()}, examples, counted)

    def absorb(self, client: str, reply: State, examples: object, counted: bool = True) -> None:
        """Add the client's update to the round, or raise BadReply. The reply's tensors are overwritten.

        Unless `counted`, `examples` only stands in for a count, and the ledger gets none.
        """
        settings = self._run.settings.aggregation
        with self.costs.spent("aggregating"):
            sent = self.settle(client)
            self.costs.moved(client, received=size_in_bytes(reply))
            count = screen_examples(examples, settings.max_examples)
            if isinstance(self.rule, TopAgg) and ballots.CHOSEN in reply:
                self.rule.add_ballot(reply)
                self._note(client, count)
                return
            parameters, buffers = self.changes.of(reply, sent)
            norms = {name: norm([change]) for name, change in parameters.items()}
            length = math.hypot(*norms.values())
            if not math.isfinite(length):
                raise BadReply("the update overflows")
            if self._flushed:
                self.piecemeal = True
                self._warn_once(("piecemeal", ""), PIECEMEAL)
            weight = self._limits.note(client, count, length)
            self._note(client, count if counted else None, length, norms)
            if self._observes_outputs:
                self._softmax.append(shows_softmax(self._run, parameters))
            update = Update(client, count, weight or 0, parameters, buffers)
            if weight is None or self.changes.waits:
                self._backlog.put(update)
            else:
                self._add(update, self._bounds.update_clip)

    def record_figure(self, name: str, value: float) -> None:
        """Put a figure about the new model in the round's checkpoint, and in its line of metrics."""
        self.metrics[name] = self._facts[name] = value

    def drop(self, client: str, reason: str) -> None:
        super().drop(client, reason)
        if self.noise:
            self.noise.charge(client, 1)

    def _add(self, update: Update, bound: float | None) -> None:
        update = self.changes.final(update)
        if bound is not None and self._limits.norms[update.client] > bound:
            length = norm(update.parameters.values())  # now without the tensors that stay frozen
            if length > bound:
                update = replace(update, parameters=shrunk(update.parameters, bound / length))
        self.rule.add(self.on_update(update))

    def flush(self) -> Applied:
        """Clip and weigh every update that has waited for the round's other replies."""
        if self.changes.waits:
            self._decide()
        if self._softmax and not self.outstanding:  # before a wrapper puts noise on what it shows
            self._observe_outputs()
        applied, backlog = self._limits.close(self.issuer.reference), self._backlog
        self._backlog = Backlog(self._run.folder)
        for update in backlog.updates:
            self._flushed, self._widest = True, max(self._widest, applied.update_clip or 0)
            bound = applied.clips.get(update.client, applied.update_clip)
            self._add(replace(update, weight=applied.weights[update.client]), bound)
        return replace(applied, update_clip=applied.update_clip and max(applied.update_clip, self._widest))

    def _decide(self) -> None:
        """Every update has waited until now, so none has had noise yet."""
        self.changes.decide()
        self._set_level_again(self.changes.bits)  # tensors that thaw may bear less noise

    def refuse_if_all_misfit(self) -> None:
        """Raise InputError if no reply fits the model. One client alone cannot stop a run."""
        if len(self.misfits) == len(self.addressed) > 1:
            client = min(self.misfits)
            raise InputError(
                f"No reply of round {self.number} goes with the server's model, so the run stops at its last "
                f"one. {client}: {self.dropped[client]}."
            )

    def _note(
        self, client: str, count: int | None, length: float | None = None, norms: Mapping[str, float] = {}
    ) -> None:
        part = Contribution(client=client, examples=None, norm=None, weight=None)
        # These tell of the client's data, without noise, and a ledger may be shown to auditors.
        if not self._run.settings.privacy:
            score = expected_score(self._run, norms) if self.covered and norms else None
            part = part.model_copy(update={"examples": count, "norm": length, "score": score})
        self.accepted[client] = part
        if self.noise:
            bits = REPLY_BITS + LEVEL_BITS * self._bounds.noise_calibrated
            self.noise.charge(client, bits + (self._limits.bits(client) if norms else 0))

    def with_noise(self, step: Step) -> Step:
        """The step under the round's noise, with the clients' charges for it in the ledger."""
        noise, parameters, buffers = self.noise, step.parameters, step.buffers
        assert noise is not None
        if step.influence:
            self._observe_outputs()
            parameters = noise.cover(parameters, [*self.accepted, *step.remembered], step.influence)
            for client in step.remembered:
                noise.charge(client, LEVEL_BITS * self._bounds.noise_calibrated)
        if step.buffer_influence:
            buffers = noise.cover_buffers(
                buffers, self.issuer.reference, self.accepted, step.buffer_influence()
            )
        noise.settle()
        return replace(step, parameters=parameters, buffers=buffers, influence=None, buffer_influence=None)

    def finish(self, score: Callable[[State], float | None], last: bool = False) -> State | None:
        """Commit and return the next global model. None, and no commit, if the round has no update.

        Where the noise has no codes to cover, the `last` round gets none, as in CRFL: smoothing adds it.
        """
        self.drop_unanswered()
        self.refuse_if_all_misfit()
        with self.costs.spent("aggregating"):
            applied = self.flush()
            sigma = 0.0 if last else applied.noise
            step = self.rule.finish()
            if step is None:
                return None
            self._charge_private_round(step)
            self._suit_private_sites(step, applied)
            state, model_norm = self._take(step, applied.model_clip, sigma)
            # The round outlives its end, and would hold the aggregate in memory.
            self.rule = Decided(self.rule.name, None)
            if not math.isfinite(norm(state[name] for name in step.parameters)):
                logger.warning(
                    "round %d: the aggregate is not finite, so the model stays as it was", self.number
                )
                return None
        if self._run.settings.watermark.enabled and self._run.settings.watermark.common_mark:
            with self.costs.spent("marking"):
                state = self.issuer.with_common_mark(state)
        with self.costs.spent("evaluating"):
            accuracy = score(state)
        unmoved = {"unmoved": len(self.noise.unmoved)} if self.noise and self.noise.unmoved else {}
        checkpoint = self._run.commit(
            state,
            self.metrics | self.costs.summary(),
            round=self.number,
            rule=self.rule.name,
            contributions=[
                self._completed(part, step, applied).model_copy(update={"epsilon": self.epsilons.get(client)})
                for client, part in self.accepted.items()
            ],
            update_clip=applied.update_clip,
            model_clip=applied.model_clip,
            noise=self.noise.sigma if self.noise else sigma,
            model_norm=model_norm,
            typical_norm=applied.typical_norm,
            facts=step.facts | self.changes.facts | self._facts | unmoved,
            accuracy=accuracy,
            seconds=round(self.costs.seconds, 3),
            covered=self.covered,
        )
        self.issuer.tracker.log_round(checkpoint, self.metrics)
        for topic, text in (notices_of(self._run, checkpoint) | margin_notice(self._run, checkpoint)).items():
            self._warn_once(topic, text)
        for kind, text in self.changes.notices().items():
            self._warn_once((kind, ""), text)
        return state

    def _completed(self, part: Contribution, step: Step, applied: Applied) -> Contribution:
        client = part.client
        limits = {"counted": applied.weights.get(client), "clip": applied.clips.get(client)}
        return part.model_copy(
            update={"weight": step.shares.get(client), **(limits if part.examples else {})}
        )

    def _charge_private_round(self, step: Step) -> None:
        """A private rule's noise is a fixed multiple of the most that any one client can add."""
        if self.covered and isinstance(multiplier := step.facts.get("noise_multiplier"), float):
            mu, bits = dict.fromkeys(self.accepted, 1 / multiplier), dict.fromkeys(self.accepted, 0)
            self._run.record(Disclosure(round=self.number, noise=0, mu=mu, bits=bits))

    def _take(self, step: Step, rho: float | None, sigma: float) -> tuple[State, float]:
        """The next model, and its norm before the clip."""
        reference, trainable = self.issuer.reference, self._run.start.trainable  # the bound was set for these
        pairs = (zip(parts_of(reference[n]), parts_of(step.parameters[n]), strict=True) for n in trainable)
        length = norm(before + change for parts in pairs for before, change in parts)
        if not self.noise or (rho is not None and length > rho):
            moved = {name: reference[name] + change for name, change in step.parameters.items()}
            moved |= clip({name: moved[name] for name in trainable}, rho)[0]
            if not self.noise:
                for value in moved.values() if sigma else ():
                    value += gaussian_noise(value.shape, sigma).to(value)
                return self.model_with(moved, step.buffers), length
            # The clip never moves two models apart, so influences hold.
            step = replace(
                step, parameters={name: moved.pop(name).sub_(reference[name]) for name in [*moved]}
            )
        step = self.with_noise(step)
        for name in step.parameters:
            step.parameters[name] = reference[name] + step.parameters[name]
        return self.model_with(step.parameters, step.buffers), length

    def model_with(self, parameters: State, buffer_changes: State) -> State:
        """The round's model with these parameters, and these changes to its buffers, in its own dtypes."""
        reference = self.issuer.reference
        moved = {name: value.to(reference[name].dtype) for name, value in parameters.items()}
        for name, change in buffer_changes.items():
            value = reference[name].double() + change
            if name.endswith("running_var"):
                value = value.clamp(min=0)  # only rounding or noise could take it below
            moved[name] = (
                value if reference[name].is_floating_point() else value.round().clamp(0, 2**53)
            ).to(reference[name].dtype)
        state = reference | moved
        ties = tied_names(self.issuer.model).items()
        return state | {alias: state[first] for alias, first in ties if {alias, first} <= state.keys()}
