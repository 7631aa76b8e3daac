"""How far one poisoned round can move a linear head under cross-entropy.

docs/explanation/certificates.md has the derivation.
"""

import math
from dataclasses import dataclass

import numpy as np

Sizes = float | np.ndarray


def largest_safe_rate(feature_norm: float, pull: float) -> float:
    """Give the highest rate at which SGD never moves two heads apart. `pull` is weight decay plus prox mu."""
    return 2 / (feature_norm**2 / 2 + 2 * pull)


def gradient_change(trigger: Sizes, feature_norm: float, weight_norm: Sizes, label_flips: bool) -> Sizes:
    """The most that poisoning changes one example's gradient, if its features move by `trigger`."""
    probabilities = np.minimum(weight_norm * trigger / 2, math.sqrt(2))
    return math.sqrt(2) * trigger + feature_norm * (probabilities + math.sqrt(2) * label_flips)


@dataclass(frozen=True)
class Poisoning:
    """What an attacker does. Any scale from 1 up to `scale` is meant."""

    trigger: Sizes
    poison_ratio: Sizes
    scale: float
    label_flips: bool


@dataclass(frozen=True)
class RecordedAttack:
    """What the ledger says of an attack that took place."""

    poisoning: Poisoning  # with exactly this scale
    share: float  # of the aggregate, for all its attackers
    update_norm: float  # the longest of theirs, scaled and before clipping


@dataclass(frozen=True)
class AttackedRound:
    """Upper bounds on what is known of the round."""

    travel: float  # local steps times the learning rate
    feature_norm: float  # of a clean example, with the bias's 1
    weight_norm: float  # spectral, of the copy that a client is sent
    update_norm: float  # before clipping, of the clients that are not on record as attackers
    update_clip: Sizes = math.inf  # the highest that either twin has

    def shift(self, threat: Poisoning, share: Sizes, recorded: RecordedAttack | None = None) -> np.ndarray:
        """How far the mean can move from the recorded one, if clients with this share carry out the threat.

        With no attack on record, the run may be the clean twin or the attacked one. A recorded attack may
        stay, vanish or be replaced, so undoing it is paid for whatever the threat.
        """
        deviation = self._deviation(threat)
        change = self._change(self.update_norm, 1.0, threat.scale, deviation)
        if recorded is None:
            return np.asarray(share * change)
        own, sent = self._deviation(recorded.poisoning), (recorded.update_norm, recorded.poisoning.scale)
        undone = self._change(*sent, 1.0, own)
        # The change is convex in the new scale, so it is largest at an end of the range.
        unscaled, scaled = (self._change(*sent, scale, own + deviation) for scale in (1.0, threat.scale))
        replaced = np.maximum(unscaled, scaled)
        return np.asarray(recorded.share * undone + share * np.maximum(change, replaced - undone))

    def _deviation(self, poisoning: Poisoning) -> Sizes:
        """The distance from a poisoned update, before it is scaled, to the same client's honest one."""
        trigger, ratio = poisoning.trigger, poisoning.poison_ratio
        drift = self.travel * math.sqrt(2) * (self.feature_norm + ratio * trigger)
        gradient = gradient_change(
            trigger, self.feature_norm, self.weight_norm + drift, poisoning.label_flips
        )
        return self.travel * ratio * gradient

    def _change(self, sent_norm: float, sent_scale: float, new_scale: float, deviation: Sizes) -> Sizes:
        """The distance from a recorded update to another, if the two are `deviation` apart unscaled."""
        change = new_scale * deviation + abs(new_scale / sent_scale - 1) * sent_norm
        return np.minimum(change, self.update_clip + np.minimum(sent_norm, self.update_clip))


def headroom(update_clip: Sizes | None, later_update_norm: float, multiple: float = 0.0) -> Sizes:
    """The distance between twins up to which no later update of either is clipped.

    Clipping an update, unlike clipping the model, can move two models apart. The twins' updates differ by
    at most twice their distance, so a clip that is a `multiple` of the typical update can fall by that too.
    """
    return math.inf if update_clip is None else (update_clip - later_update_norm) / (2 + 2 * multiple)
