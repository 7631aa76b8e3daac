"""The ways of washing a training copy that `bench escape` prices, each with strengths from mild to harsh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fedwitness.research.attacks.removal import combining, degrading, projecting, retraining
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State

REPAIR_RATE = 1e-3  # Adam's usual
RECENT = 5  # one round in so many is recent enough to average: older copies are of a worse model
MILD = 0.003  # of the inputs' energy: a projection that loses this costs next to nothing
LONG = 5  # times a wash's steps, to train from the start


@dataclass(frozen=True, eq=False)
class Kit:
    """What a leaker washes with. It knows the `start`, as a pretrained model or a seed is public."""

    leaker: Leaker
    start: State
    copies: Sequence[State]  # oldest first; the last is the one to leak
    steps: int  # of training, for each wash that trains

    @property
    def copy(self) -> State:
        return self.copies[-1]

    @cached_property
    def sight(self) -> projecting.Sight:
        return projecting.sight_of(self.leaker, self.copy)

    def of_change(self, edit: Callable[[State], State], state: State | None = None) -> State:
        """The start, plus what `edit` makes of each layer's change since then."""
        state = state or self.copy
        edited = edit(state | {name: state[name] - self.start[name] for name in self.sight})
        return state | {name: self.start[name] + edited[name] for name in self.sight}

    def training(self, rate: float, effort: int = 1) -> Leaker:
        changes = {"steps": effort * self.steps, "lr": rate, "optimizer": "adam"}
        return replace(self.leaker, training=self.leaker.training.model_copy(update=changes))

    def repaired(self, state: State, rate: float = REPAIR_RATE, effort: int = 1) -> State:
        """Trained on the leaker's inputs to answer as the copy does."""
        return retraining.imitate(self.training(rate, effort), state, self.copy)

    def noised(self, state: State, level: float) -> State:
        """With noise of `level` times the difference of the last two copies, which shows a code's size."""
        sizes = {name: level * float((self.copy[name] - self.copies[-2][name]).std()) for name in self.sight}
        return projecting.hidden_noise(self.sight, state, sizes, self.leaker.generator())

    def alone(self) -> State:
        """What the leaker trains without the federation."""
        return retraining.fine_tune(self.training(REPAIR_RATE, LONG), self.start)


@dataclass(frozen=True)
class Wash:
    label: str
    make: Callable[[Kit, float], State]
    strengths: Sequence[float]


def _ladder(mildest: float, harshest: float) -> list[float]:
    """Fifteen strengths at equal ratios, of which a bisection tries four."""
    return [float(f"{each:.2g}") for each in np.geomspace(mildest, harshest, 15)]


def _project(kit: Kit, lost: float) -> State:
    return projecting.projected(kit.sight, kit.copy, 1 - lost)


def _project_change(kit: Kit, lost: float, state: State | None = None) -> State:
    return kit.of_change(partial(projecting.projected, kit.sight, energy=1 - lost), state)


def _low_rank(kit: Kit, rank: float) -> State:
    return kit.of_change(lambda change: {n: degrading.truncated(change[n], int(rank)) for n in kit.sight})


def _low_rank_as_seen(kit: Kit, rank: float) -> State:
    return kit.of_change(partial(projecting.low_rank_as_seen, kit.sight, rank=int(rank)))


def _mean(kit: Kit, count: float) -> State:
    return combining.mean(kit.leaker.outline, kit.copies[-int(count) :])


def _prune_change(kit: Kit, kept: float) -> State:
    return kit.of_change(partial(degrading.prune, kit.leaker.outline, share=1 - kept))


def _everything(kit: Kit, lost: float) -> State:
    recent = _mean(kit, max(1, len(kit.copies) // RECENT))
    return kit.repaired(kit.noised(_project_change(kit, lost, recent), 1.0))


LOST, KEPT, LEVELS = _ladder(1e-4, 0.3), _ladder(0.7, 0.005), _ladder(0.1, 20)
RANKS = [128, 96, 64, 48, 32, 24, 16, 12, 10, 8, 6, 4, 3, 2, 1]
BITS, RATES, COUNTS = [6, 5, 4, 3, 2], _ladder(1e-3, 0.1)[::2], [2, 4, 1000]

AFTER_CHEATING = Wash("change projected", _project_change, LOST)
WASHES = [
    Wash("pruned", lambda kit, kept: degrading.prune(kit.leaker.outline, kit.copy, 1 - kept), KEPT),
    Wash("quantised", lambda kit, bits: degrading.quantise(kit.leaker.outline, kit.copy, bits), BITS),
    Wash(
        "noise",
        lambda kit, level: degrading.additive_noise(kit.leaker.outline, kit.copy, level),
        _ladder(0.02, 3),
    ),
    Wash("fine-tuned", lambda kit, rate: retraining.fine_tune(kit.training(rate), kit.copy), RATES),
    Wash("fine-tuned on the copy's answers", lambda kit, rate: kit.repaired(kit.copy, rate), RATES),
    Wash("mean of its own copies", _mean, COUNTS),
    Wash("projected", _project, LOST),
    Wash("noise off its data", lambda kit, level: kit.noised(kit.copy, level), LEVELS),
    Wash("projected, noise", lambda kit, level: kit.noised(_project(kit, MILD), level), LEVELS),
    Wash("projected, repaired", lambda kit, lost: kit.repaired(_project(kit, lost)), LOST),
    Wash("change pruned", _prune_change, KEPT),
    Wash("change at low rank", _low_rank, RANKS),
    AFTER_CHEATING,
    Wash("change at low rank on its data", _low_rank_as_seen, RANKS),
    Wash("change at low rank, repaired", lambda kit, rank: kit.repaired(_low_rank(kit, rank)), RANKS),
    Wash("mean, change projected, noise, repaired", _everything, LOST),
]
DISTILLED = Wash("distilled", lambda kit, rate: kit.repaired(kit.start, rate, LONG), [REPAIR_RATE])
