"""How far one poisoned round can move a linear head under cross-entropy. Derived in docs/certificates.md."""

import math
from dataclasses import dataclass

import numpy as np

Sizes = float | np.ndarray


def largest_safe_rate(feature_norm: float, pull: float) -> float:
    """Up to this learning rate, SGD never moves two heads apart. `pull` is weight decay plus FedProx's mu."""
    return 2 / (feature_norm**2 / 2 + 2 * pull)


def gradient_change(trigger: Sizes, feature_norm: float, weight_norm: Sizes, label_flips: bool) -> Sizes:
    """The most that poisoning changes one example's gradient, if its features move by `trigger`."""
    probabilities = np.minimum(weight_norm * trigger / 2, math.sqrt(2))
    return math.sqrt(2) * trigger + feature_norm * (probabilities + math.sqrt(2) * label_flips)


@dataclass(frozen=True)
class AttackedRound:
    """Upper bounds on what is known of the round."""

    travel: float  # local steps times the learning rate
    feature_norm: float  # of a clean example, with the bias's 1
    weight_norm: float  # spectral, of the copy that a client is sent
    update_norm: float  # as recorded, before clipping
    update_clip: float | None
    attack_is_recorded: bool  # if not, the recorded run may be the clean twin or the attacked one

    def update_change(self, trigger: Sizes, poison_ratio: Sizes, scale: float, label_flips: bool) -> Sizes:
        """The distance from an attacker's scaled, poisoned update to the honest one that it replaces."""
        drift = self.travel * math.sqrt(2) * (self.feature_norm + poison_ratio * trigger)
        gradient = gradient_change(trigger, self.feature_norm, self.weight_norm + drift, label_flips)
        change = self.travel * poison_ratio * gradient + (1 - 1 / scale) * self.update_norm
        if not self.attack_is_recorded:
            change = change * scale
        if self.update_clip is None:
            return change
        return np.minimum(change, self.update_clip + min(self.update_norm, self.update_clip))


def headroom(update_clip: float | None, later_update_norm: float) -> float:
    """The distance between twins up to which no later update of either is clipped.

    Clipping an update, unlike clipping the model, can move two models apart.
    """
    return math.inf if update_clip is None else (update_clip - later_update_norm) / 2
