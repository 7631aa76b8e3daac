"""One round's bounds and weights: the rules of `Bounds` and `weigh`, applied to replies as they arrive."""

import heapq
from dataclasses import dataclass

from fedwitness.certify.defences.clipping import AUTO_MODEL_CLIP, typical_norm
from fedwitness.certify.recorded_rules import (
    bounds_of,
    client_weights,
    norm_votes,
)
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, norm


@dataclass(frozen=True)
class Applied:
    update_clip: float | None
    model_clip: float | None
    noise: float
    typical_norm: float | None
    weights: dict[str, int]


class Limits:
    def __init__(self, run: Evidence, round: int) -> None:
        self._run, self._round, self._bounds = run, round, bounds_of(run)
        self._earlier = (
            typical_norm(norm_votes(run, round - 1).values()) if self._bounds.follows_updates else 0.0
        )
        self.least_clip = self._bounds.clip_at(self._earlier)
        self.claims: dict[str, int] = {}
        self.norms: dict[str, float] = {}
        self._heaviest: list[int] = []  # a heap of as many undeclared claims as can be cut

    def note(self, client: str, claim: int, length: float) -> int | None:
        """The client's weight, if no later reply can change that or the clipping of its update."""
        self.claims[client], self.norms[client] = claim, length
        weight = self._sure_weight(client, claim)
        return None if self._bounds.update_clip_follows and length > (self.least_clip or 0) else weight

    def close(self, reference: State) -> Applied:
        """The round's numbers, once every reply is noted. `reference` is the model that it started from."""
        bounds, weights = self._bounds, client_weights(self._run, self.claims)
        if not bounds.follows_updates:
            return Applied(bounds.update_clip, bounds.rho(self._round), bounds.noise, None, weights)
        typical = typical_norm((norm_votes(self._run, self._round) | self.norms).values())
        first = next((c.typical_norm for c in self._run.checkpoints if c.typical_norm is not None), typical)
        return Applied(
            bounds.clip_at(max(self._earlier, typical)),
            bounds.rho(self._round, self._travelled(reference) + typical),
            bounds.sigma(first),
            typical,
            weights,
        )

    def _sure_weight(self, client: str, claim: int) -> int | None:
        settings, most_cut = self._run.settings.aggregation, 2 * self._bounds.liars - 1
        if settings.weights == "equal" or settings.rule == "topagg":
            return 1
        if client in settings.sizes or most_cut < 0:
            return settings.sizes.get(client, claim)
        if len(self._heaviest) < most_cut:
            heapq.heappush(self._heaviest, claim)
            return None
        return claim if heapq.heappushpop(self._heaviest, claim) == claim else None

    def _travelled(self, reference: State) -> float:
        """What earlier rounds have added to the model clip."""
        run, bounds = self._run, self._bounds
        last = next((c for c in reversed(run.checkpoints) if c.finishes_round), None)
        added = (last.model_clip or 0) - (bounds.rho(last.round) or 0) if last else 0.0
        if run.latest.rule == "external":  # such as pretrained weights, larger than those it started with
            given = norm(reference[name] for name in run.start.trainable)
            return max(added, AUTO_MODEL_CLIP * given - (bounds.rho(self._round) or 0))
        return added
