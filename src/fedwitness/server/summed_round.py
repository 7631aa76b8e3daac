"""Training rounds whose updates reach the server only in a sum, and the one of Flower's own SecAgg+."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from fedwitness.defences.clipping import clip
from fedwitness.evidence.entries import Contribution
from fedwitness.flower._internals import SecAggSum
from fedwitness.models.running import widened
from fedwitness.secure.terms import FROZEN, HALF_PRECISION
from fedwitness.server.changes import holds_differences
from fedwitness.server.issuer import Issuer
from fedwitness.server.limits import Applied
from fedwitness.server.rules.base import Decided, Rule, Step
from fedwitness.server.screening import BadReply
from fedwitness.server.training_round import TrainingRound
from fedwitness.tensors import State, norm

NOT_MASKED = "the reply is no part of a secure sum. The ClientApp needs fedwitness.SecureMod in its mods"
IMPOSSIBLE = "honest sites cannot have made it, so one broke the protocol"


class SummedRound(TrainingRound):
    """A round that takes no single update. Its subclasses decide its step, and its bounds."""

    name: ClassVar[str]  # stands in the ledger for the rule, which a sum leaves no choice of

    def __init__(
        self, issuer: Issuer, number: int, rule: Rule, gain: float, may_differ: bool, keys: Mapping[str, str]
    ) -> None:
        super().__init__(issuer, number, Decided(self.name, None), gain)
        self._applied: Applied | None = None
        self._asks_form = may_differ and not issuer.run.latest.round

    def absorb(self, client: str, reply: State, examples: object, counted: bool = True) -> None:
        raise BadReply(NOT_MASKED)

    def flush(self) -> Applied:
        return self._applied or super().flush()

    def _decide_step(self, step: Step) -> None:
        """Take this step, in which every counter goes up by one."""
        reference, names = self.issuer.reference, self.changes.statistics
        counters = {n: torch.ones_like(reference[n], dtype=torch.float64) for n in names}
        parameters = {n: t.to(widened(reference[n]).dtype) for n, t in step.parameters.items()}
        self.rule = Decided(
            self.rule.name, replace(step, parameters=parameters, buffers=counters | step.buffers)
        )


class SecAggRound(SummedRound):
    """A round of an app that runs Flower's SecAgg+ itself. The sum is of whole replies, marks included.

    Nothing clips a client, so no theorem covers its copy.
    """

    name, can_cover = "secure-flower", False

    def take_mean(self, mean: State, claims: Mapping[str, object], made: SecAggSum) -> None:
        """Take the copies off the `mean` of the replies that made these claims, or else drop them all."""
        with self.costs.spent("aggregating"):
            try:
                self._take_mean(mean, claims, made)
            except BadReply as reason:
                for client in claims:
                    self.drop(client, f"the secure sum is lost: {reason}")

    def _take_mean(self, mean: State, claims: Mapping[str, object], made: SecAggSum) -> None:
        reference, changes, most = (
            self.issuer.reference,
            self.changes,
            self._run.settings.aggregation.max_examples,
        )
        counts = {c: n for c, n in claims.items() if isinstance(n, int) and 0 <= n <= most}
        weights = {client: made.weight_of(count) for client, count in counts.items()}
        # Were a weight in the sum another than its claim, the others' marks would not come off in full.
        is_claimed = abs(made.weight - sum(weights.values())) * made.steps < 0.5
        if len(counts) < len(claims) or not (made.weight and is_claimed):
            raise BadReply("its weight is not that of the examples that the clients claim")
        if mean.keys() != reference.keys():
            raise BadReply("it does not hold all of the model's tensors")
        floats = [name for name in changes.statistics if reference[name].is_floating_point()]
        step = {name: mean[name].double() for name in (*changes.learning, *changes.frozen, *floats)}
        if any(t.shape != reference[name].shape for name, t in step.items()):
            raise BadReply("it does not go with the model")
        for name in (name for name, t in step.items() if not t.ndim):  # Flower leaves a scalar half decoded
            step[name] = (step[name] - (len(claims) - 1) * made.clipping_range) / made.weight
        # Past this, it has wrapped around, which shows the signs of others' terms.
        reach = len(claims) * made.clipping_range / made.weight
        if not all((t.abs() <= reach).all() for t in step.values()):
            raise BadReply(IMPOSSIBLE)
        if self._asks_form and holds_differences(step, reference, changes.learning):
            raise BadReply("it holds differences or gradients. Have the clients send their trained weights")
        for client, weight in weights.items():
            copy = self.settle(client)
            for name, change in step.items():  # the client's term, had it not trained
                term = (copy[name].double() * weight).clamp_(-made.clipping_range, made.clipping_range)
                change.sub_(term, alpha=1 / made.weight)
        rounding = 2 * reach / made.steps
        for name in changes.frozen:
            if (step[name].abs() > 2 * rounding + HALF_PRECISION * reference[name].abs()).any():
                raise BadReply(FROZEN.format(name))
        parameters, _ = clip({name: step[name] for name in changes.learning}, self._bounds.update_clip)
        self._limits.norms = {"the mean": norm(parameters.values())}
        self._applied = replace(self._limits.close(reference), update_clip=self._bounds.update_clip)
        shares = {client: weight / made.weight for client, weight in weights.items()}
        for client, count in counts.items():
            self.accepted[client] = Contribution(
                client=client, examples=count or None, norm=None, weight=None
            )
        self._decide_step(Step(parameters, {name: step[name] for name in floats}, shares))
