"""How far clients that do anything at all can move one weighted mean of clipped updates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedwitness.defences.clipping import typical_norm_range


def largest_shifts(
    moved: np.ndarray, clipped_norm: float, highest_clips: np.ndarray, reclipping: np.ndarray
) -> np.ndarray:
    """Bound the mean's shift for 0, 1, ... malicious clients. Each array is indexed by that number too.

    The `moved` share of the mean loses updates no longer than the recorded `clipped_norm`, and gains ones no
    longer than the highest clip. `reclipping` is what another clip does to the updates that stay.
    """
    return moved * (clipped_norm + np.where(moved > 0, highest_clips, 0)) + reclipping


@dataclass(frozen=True)
class Weights:
    """One round's weights, and what attackers can make of them under `weighing.weigh`."""

    claims: Sequence[int]  # of the clients that replied and have no declared size
    sizes: Sequence[int]  # of those that replied and have one
    absent_sizes: Sequence[int] = ()  # declared for clients that did not reply, but could have
    most: int = 0  # the largest claim that is accepted; 0 if every client's size is declared
    liars: int = 0
    believed: int = 0
    earlier: int = 0  # the typical weight of the round before

    def moved_share(self, attackers: int) -> float:
        """The most of the mean that does not stay with the same honest client, whatever the attackers claim.

        They may also stay silent. At least one client that replied is honest.
        """
        belief = self._lowest_belief(attackers)
        believed = replace(self, claims=np.minimum(self.claims, belief).tolist())
        cut = np.minimum(believed.claims, believed._lowest_ceiling(attackers))
        whole, least = (self._lightest(claims, attackers) for claims in (self.claims, cut))
        declared = sum(sorted([*self.sizes, *self.absent_sizes], reverse=True)[:attackers])
        # A ceiling that cuts honest claims cuts the attackers' too, so it never helps those who claim.
        honest = self._lightest(believed.claims, attackers)
        claimed = attackers * self.most / (attackers * self.most + honest)
        held = min(1.0, min(claimed, self._under_the_ceiling(attackers)) + declared / (declared + least))
        # Attackers can also move the ceiling, and with it weight from one honest client to another.
        reweighed = min(1.0, float(np.sum(self.claims) - cut.sum()) / whole) if attackers else 0.0
        return 1 - (1 - held) * (1 - reweighed)

    def _lightest(self, claims: Sequence[int] | np.ndarray, attackers: int) -> float:
        """The least that the honest clients weigh together."""
        weights = np.sort(np.r_[claims, self.sizes])
        return float(weights[: len(weights) - attackers].sum())

    def _lowest_belief(self, attackers: int) -> float:
        """Attackers cannot bring the highest claim that is believed below this."""
        if not self.believed:
            return np.inf
        return self.believed * max(
            1, self.earlier, typical_norm_range([*self.claims, *self.sizes], attackers)[0]
        )

    def _lowest_ceiling(self, attackers: int) -> float:
        """Attackers cannot bring the ceiling on claims below this, or gain nothing by it."""
        claims = np.sort(np.asarray(self.claims, float))
        few = min(self.liars, (len(claims) + len(self.sizes) + attackers - 1) // 2)
        if not few or not len(claims):
            return np.inf
        # A ceiling is safe if the honest clients, without their heaviest `few`, outweigh `few` claims at it.
        rest = claims[: max(0, len(claims) - attackers - few)]
        below = np.searchsorted(rest, claims)
        safe = claims[few * claims <= np.r_[0, rest.cumsum()][below] + (len(rest) - below) * claims]
        # Under the smallest claim, the clients weigh alike, unless some have declared sizes.
        return float(safe.max(initial=1 if self.sizes or self.absent_sizes else claims[0]))

    def _under_the_ceiling(self, attackers: int) -> float:
        """The share that claims can win, given that the heaviest few clients hold at most half."""
        if attackers >= 2 * self.liars:
            return 1.0
        replies, shares = len(self.claims) + len(self.sizes), [0.0]
        for honest in range(replies - attackers, replies + 1):
            for claiming in range(1, attackers + 1):
                few = min(self.liars, (honest + claiming - 1) // 2)
                if claiming > few:
                    shares.append(claiming / (2 * few) if few else 1.0)
                    continue
                # The heaviest honest clients fill the other places, with at least their part of the weight.
                beside = 0 if self.sizes or self.absent_sizes else (few - claiming) / honest
                shares.append((0.5 - beside) / (1 - beside))
        return min(1.0, max(shares))
