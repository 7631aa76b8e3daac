"""One round, apart from any transport: send copies, screen and clip replies, aggregate, checkpoint."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fedwitness.certify.defences.clipping import clip
from fedwitness.certify.notices import Topic, cut_claim, notices_of
from fedwitness.certify.recorded_rules import (
    metric_weights,
    removes_own_marks,
)
from fedwitness.evidence.entries import Contribution, Drop, Stage
from fedwitness.evidence.evaluations import Scores
from fedwitness.models.running import widened
from fedwitness.privacy import ballots
from fedwitness.randomness import gaussian_noise
from fedwitness.server.backlog import Backlog
from fedwitness.server.budget import check_rule
from fedwitness.server.costs import Costs
from fedwitness.server.held_copies import HeldCopies
from fedwitness.server.issuer import Issuer
from fedwitness.server.limits import Applied, Limits
from fedwitness.server.rules.base import Rule, Step, Update
from fedwitness.server.rules.topagg import TopAgg
from fedwitness.server.screening import BadReply, screen_examples, screen_tensors
from fedwitness.tensors import State, norm, size_in_bytes, tied_names
from fedwitness.watermark.code.own_mark import find_own_mark

MAX_REASON_LENGTH = 300  # an exception's first lines; a client must not be able to swell the ledger
PIECEMEAL = (
    "the app pulls its replies a few at a time, so each update is clipped and weighed against only those "
    "that came before it. An early attacker can escape both. Use send_and_receive, or set "
    "aggregation.update_clip and aggregation.sizes."
)

logger = logging.getLogger(__name__)


class Round:
    """The copies of one stage of one round. Enough on its own for evaluation."""

    def __init__(self, issuer: Issuer, number: int, stage: Stage) -> None:
        self.issuer, self.number, self.stage = issuer, number, stage
        self.costs = Costs()
        self.dropped: dict[str, str] = {}
        self.scores: dict[str, Scores] = {}  # what clients report of their copies
        self._outstanding = HeldCopies(issuer.run.folder)
        self._addressed: set[str] = set()
        self.request: dict[str, int | float] = {}  # further settings for the clients

    def claim(self, client: str) -> bool:
        """False if the name is already taken: two holders of one copy could not be told apart."""
        fresh = client not in self._addressed
        self._addressed.add(client)
        return fresh

    def copy_for(self, client: str) -> State:
        with self.costs.spent("marking"):
            copy = self.issuer.issue(client, self.number, self.stage)
            self._outstanding.put(client, copy, self.issuer.reference)
        self.costs.moved(client, sent=size_in_bytes(copy))
        return copy

    def settle(self, client: str) -> State:
        """The copy that the client was sent, which is forgotten: only one reply to it counts."""
        return self._outstanding.take(client)

    @property
    def outstanding(self) -> Collection[str]:
        """The clients that hold a copy, and have neither been answered for nor dropped."""
        return self._outstanding.clients

    def drop(self, client: str, reason: str) -> None:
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
        if topic not in self.issuer.warned:
            self.issuer.warned.add(topic)
            logger.warning("round %d: %s", self.number, text)


class TrainingRound(Round):
    def __init__(self, issuer: Issuer, number: int, rule: Rule) -> None:
        super().__init__(issuer, number, "train")
        check_rule(issuer.run, rule.name)
        self.rule, self._run = rule, issuer.run
        if isinstance(rule, TopAgg):
            self.request = rule.request
        self.metrics: dict[str, float] = {}  # further figures for the round's line of metrics
        self.on_update: Callable[[Update], None] = lambda _: None  # sees each update as the rule gets it
        self.piecemeal = False  # some updates were clipped and weighed before others had arrived
        self._flushed, self._widest = False, 0.0
        self._accepted: dict[str, Contribution] = {}
        self._limits, self._backlog = Limits(self._run, number), Backlog(self._run.folder)
        parameters = dict(issuer.model.named_parameters(remove_duplicate=False))
        self._moving_buffers = [
            name
            for name, tensor in issuer.reference.items()
            if name not in parameters
            and not self._run.settings.model.freeze_backbone
            and _is_statistic(name, tensor)
        ]

    def accept(
        self, client: str, reply: Mapping[str, Tensor], examples: object, counted: bool = True
    ) -> None:
        """Add the client's update to the round, or raise BadReply.

        Unless `counted`, `examples` only stands in for a count, and the ledger gets none.
        """
        settings, start = self._run.settings.aggregation, self._run.start
        with self.costs.spent("aggregating"):
            sent = self.settle(client)
            self.costs.moved(client, received=size_in_bytes(reply))
            count = screen_examples(examples, settings.max_examples)
            if isinstance(self.rule, TopAgg) and ballots.CHOSEN in reply:
                self.rule.add_ballot(reply)
                self._note(client, count)
                return
            trained = screen_tensors(reply, sent)
            # Against the copy sent: otherwise the client's mark would settle in the global model.
            base = sent if settings.rebase else self.issuer.reference
            parameters = {name: widened(trained[name]) - base[name] for name in start.trainable}
            parameters, own_mark = self._without_own_mark(parameters, sent)
            length = norm(parameters.values())
            if not math.isfinite(length + (own_mark or 0)):
                raise BadReply("the update overflows")
            buffers = {name: trained[name].double() - base[name].double() for name in self._moving_buffers}
            if self._flushed:
                self.piecemeal = True
                self._warn_once(("piecemeal", ""), PIECEMEAL)
            weight = self._limits.note(client, count, length)
            update = Update(client, count, weight or 0, parameters, buffers)
            if weight is None:
                self._backlog.put(update)
            else:
                self._add(update, self._limits.least_clip)
            self._note(client, count if counted else None, length, own_mark)

    def _without_own_mark(self, update: State, sent: State) -> tuple[State, float | None]:
        reference, layout = self.issuer.reference, self._run.layout
        if layout is None:
            return update, None
        coded = map(layout.coded, self._run.amplitudes.get(self._run.latest.model, ()))
        if not (marked := [name for name in coded if sent[name] is not reference[name]]):
            return update, None
        with_triggers = None if layout.feature_layer is None else layout.weight(layout.feature_layer)
        marks = ((name, widened(sent[name]) - reference[name]) for name in marked)
        found = find_own_mark(update, marks, with_triggers)
        return found.cleaned if removes_own_marks(self._run) else update, found.share

    def _add(self, update: Update, bound: float | None) -> None:
        if bound is not None and self._limits.norms[update.client] > bound:
            update = replace(update, parameters=clip(update.parameters, bound)[0])
        self.rule.add(update)
        self.on_update(update)
        self._widest = max(self._widest, bound or 0)

    def flush(self) -> Applied:
        """Clip and weigh every update that has waited for the round's other replies."""
        applied, backlog = self._limits.close(self.issuer.reference), self._backlog
        self._backlog = Backlog(self._run.folder)
        for update in backlog.drain():
            self._flushed = True
            self._add(replace(update, weight=applied.weights[update.client]), applied.update_clip)
        return replace(applied, update_clip=applied.update_clip and max(applied.update_clip, self._widest))

    def _note(
        self, client: str, count: int | None, length: float | None = None, own_mark: float | None = None
    ) -> None:
        # All three tell of the client's data, without noise, and a ledger may be shown to auditors.
        self._accepted[client] = (
            Contribution(client=client, examples=None, norm=None, weight=None)
            if self._run.settings.privacy
            else Contribution(client=client, examples=count, norm=length, weight=None, own_mark=own_mark)
        )

    def finish(self, score: Callable[[State], float | None], last: bool = False) -> State | None:
        """Commit and return the next global model. None, and no commit, if the round has no update.

        As in CRFL, the `last` round's model is clipped but not noised: smoothing adds that noise.
        """
        self.drop_unanswered()
        with self.costs.spent("aggregating"):
            applied = self.flush()
            rho, sigma = applied.model_clip, 0.0 if last else applied.noise
            step = self.rule.finish()
            if step is None:
                return None
            state, model_norm = self._take(step, rho, sigma)
            if not all(state[name].isfinite().all() for name in step.parameters):
                logger.warning(
                    "round %d: the aggregate is not finite, so the model stays as it was", self.number
                )
                return None
        if self._run.settings.watermark.enabled and self._run.settings.watermark.common_mark:
            with self.costs.spent("marking"):
                state = self.issuer.with_common_mark(state)
        with self.costs.spent("evaluating"):
            accuracy = score(state)
        checkpoint = self._run.commit(
            state,
            self.metrics | self.costs.summary(),
            round=self.number,
            rule=self.rule.name,
            contributions=[
                part.model_copy(update={"weight": step.shares.get(client)})
                for client, part in self._accepted.items()
            ],
            update_clip=applied.update_clip,
            model_clip=rho,
            noise=sigma,
            model_norm=model_norm,
            typical_norm=applied.typical_norm,
            facts=step.facts,
            accuracy=accuracy,
            seconds=round(self.costs.seconds, 3),
        )
        self.issuer.tracker.log_round(checkpoint, self.metrics)
        for topic, text in notices_of(self._run, checkpoint).items():
            self._warn_once(topic, text)
        return state

    def _take(self, step: Step, rho: float | None, sigma: float) -> tuple[State, float]:
        """The next model, and its norm before the clip."""
        reference = self.issuer.reference
        moved, length = clip(
            {name: reference[name] + change for name, change in step.parameters.items()}, rho
        )
        if sigma:
            moved = {
                name: value + gaussian_noise(value.shape, sigma).to(value) for name, value in moved.items()
            }
        moved = {name: value.to(reference[name].dtype) for name, value in moved.items()}
        for name, change in step.buffers.items():
            value = reference[name].double() + change
            if name.endswith("running_var"):
                value = value.clamp(min=0)  # only rounding could take it below
            moved[name] = (
                value if reference[name].is_floating_point() else value.round().clamp(0, 2**53)
            ).to(reference[name].dtype)
        state = reference | moved
        ties = tied_names(self.issuer.model).items()
        return state | {
            alias: state[first] for alias, first in ties if {alias, first} <= state.keys()
        }, length


def _is_statistic(name: str, buffer: Tensor) -> bool:
    """Index tables and masks are part of the architecture, and no reply changes them."""
    if buffer.is_floating_point():
        return bool(torch.isfinite(buffer).all())
    return name.endswith("num_batches_tracked")
