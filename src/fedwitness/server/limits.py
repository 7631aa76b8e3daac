"""One round's bounds and weights: the rules of `Bounds` and `weigh`, applied to replies as they arrive."""

import heapq
import statistics
from dataclasses import dataclass

from fedwitness.defences.clipping import AUTO_MODEL_CLIP, VOTE_BITS, typical_norm
from fedwitness.defences.recorded_rules import bounds_of, norm_votes
from fedwitness.defences.standings import Standings
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, norm

LENGTH_BITS = 5  # say how many bits a new claim has


@dataclass(frozen=True)
class Applied:
    """The bounds and weights that one round applied."""

    update_clip: float | None
    model_clip: float | None
    noise: float  # unless it is calibrated
    typical_norm: float | None
    weights: dict[str, int]
    clips: dict[str, float]  # each client's own, where the update clip follows the updates


class Limits:
    """Works out one round's clips and weights as its replies arrive."""

    def __init__(self, run: Evidence, round: int, standings: Standings) -> None:
        self._run, self._round, self._bounds, self._standings = run, round, bounds_of(run), standings
        self._earlier = self._typical(norm_votes(run, round - 1)) if self._bounds.follows_updates else 0.0
        self.claims: dict[str, int] = {}
        self.norms: dict[str, float] = {}
        self._heaviest: list[int] = []  # a heap of as many undeclared claims as can be cut

    def note(self, client: str, claim: int, length: float) -> int | None:
        """Note a reply, and give its weight if no later reply can change that or its clipping."""
        self.claims[client], self.norms[client] = claim, length
        weight = self._sure_weight(client, min(claim, self._standings.most_weight(client)))
        least_clip = (self._bounds.clip_at(self._earlier) or 0) * self._standings.widening(client, 1)
        return None if self._bounds.update_clip_follows and length > least_clip else weight

    def bits(self, client: str) -> int:
        """Count the bits that the bounds and weights take from the client's reply."""
        return VOTE_BITS * self._bounds.follows_updates + self.claim_bits(client)

    def claim_bits(self, client: str) -> int:
        """Count the bits that the weights take from the client's claim."""
        claim, settings = self.claims[client], self._run.settings.aggregation
        if settings.weights == "equal" or client in settings.sizes:
            return 0
        return 1 + (LENGTH_BITS + claim.bit_length()) * (not self._standings.has_claimed(client, claim))

    def close(self, reference: State) -> Applied:
        """Fix the round's numbers, once every reply is noted. `reference` is the model that it began from."""
        bounds, standings = self._bounds, self._standings
        weights = standings.weights(self.claims)
        if not bounds.follows_updates:
            return Applied(bounds.update_clip, bounds.rho(self._round), bounds.noise, None, weights, {})
        typical = self._typical(norm_votes(self._run, self._round) | self.norms)
        first = next((c.typical_norm for c in self._run.checkpoints if c.typical_norm is not None), typical)
        clip, clips = bounds.clip_at(max(self._earlier, typical)), {}
        if clip is not None and bounds.update_clip_follows and weights:
            usual = max(standings.typical_weight, statistics.median_low(weights.values()))
            clips = {client: clip * standings.widening(client, n / usual) for client, n in weights.items()}
        rho = bounds.rho(self._round, self._travelled(reference) + typical)
        return Applied(clip, rho, bounds.sigma(first), typical, weights, clips)

    def _typical(self, norms: dict[str, float]) -> float:
        return self._bounds.vote(typical_norm(norms.values()))

    def _sure_weight(self, client: str, claim: int) -> int | None:
        settings, bounds = self._run.settings.aggregation, self._bounds
        if settings.weights == "equal" or settings.rule == "topagg":
            return 1
        if client in settings.sizes:
            return settings.sizes[client]
        if bounds.believed and claim > bounds.believed * max(1, self._standings.typical_weight):
            return None
        if not bounds.liars:
            return claim
        if len(self._heaviest) < 2 * bounds.liars - 1:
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
