"""Norm clipping, of a client's update and of the whole model (CRFL)."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from fedwitness.settings import Settings
from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import LazyState, State, in_float64, norm

if TYPE_CHECKING:
    from torch import Tensor

# The "auto" update clip, in typical norms. Honest clients with more data, or other data, go past twice.
AUTO_UPDATE_MULTIPLE = 3.0
# The next four are multiples of the starting model's norm, so that they suit models of any size. Their
# values are chosen, not derived: `bench defaults` and `bench aggregation` measure what they cost.
AUTO_UPDATE_CLIP = 0.5  # only where the clip may not follow the updates
AUTO_MODEL_CLIP = 3.0
AUTO_MODEL_CLIP_SLOPE = 0.1
AUTO_NOISE = 0.005  # the norm of one round's noise; also its most as a share of round 1's typical update
SMALLEST_SCALE = 4.0  # a chosen floor under that norm, since a model that starts near zero has to grow
# A client's norm stays a vote for this many rounds, so that a few clients who happen to have a round to
# themselves do not set its bounds, and a real change still shows within three.
VOTING_ROUNDS = 5
# A convex run's noise, in its rate times its steps over its clients. On images, that gives a mu of about 15.
CONVEX_NOISE = 0.04
STEPS_AN_EPOCH = 10  # stands in for a count that depends on the sites' data, and errs towards less noise
# A claim over this many times the typical one is beyond belief. Honest hospitals differ by tens.
BELIEVED = 100
# Where the noise covers the codes, a vote is one of 512 values, which bounds what it tells of its client.
VOTE_BITS, VOTES_AN_OCTAVE = 9, 8


def clip(tensors: State, bound: float | None) -> tuple[State, float]:
    """Shrink `tensors`, as one vector, to a norm of at most `bound`. Also returns the norm before."""
    length = norm(tensors.values())
    return tensors if bound is None or length <= bound else dict(shrunk(tensors, bound / length)), length


def shrunk(tensors: Mapping[str, "Tensor"], ratio: float) -> LazyState:
    """The tensors times just under `ratio`, so that rounding to their own types cannot take them past it."""
    import torch  # not at the top: `status` reads `Bounds`, and does without torch

    factor = ratio * (1 - max(1e-6, *(torch.finfo(tensors[name].dtype).eps for name in tensors)))
    return LazyState(tensors, lambda name: in_float64(lambda part: part * factor, tensors[name]))


@dataclass(frozen=True)
class Bounds:
    """A run's rules for clipping, noise and weights, fixed before round 1. None is no bound.

    A bound is a fixed number, or follows the updates through the typical norm M_t: the lower median of one
    vote a client, which is the norm, before clipping, of its latest update in rounds t - 4 to t. M_0 is 0.
    Fewer than half of the voters cannot take M_t outside the range of the others' votes.

    - Update clip: `update_clip`, or if it follows, `update_clip_multiple` * max(M_{t-1}, M_t). Nothing
      that happens in round t can take it below `update_clip_multiple` * M_{t-1}. `Standings` widens it for
      a heavy client, and narrows it for one whose updates have been short.
    - Model clip: `rho(t)`, or if it follows, `rho(t, M_1 + ... + M_t)`. It is never below `rho(t)`, which
      no client can shift. Weights that the caller puts in between rounds can raise it further.
    - Noise: `noise`, or if it follows, `sigma(M_1)`. So no update after round 1 can shift it. Where it is
      calibrated, `server/noise.py` fixes it before each round that has marked copies.

    Nothing follows the updates in a private run, under TopAgg, or in format 1.
    """

    update_clip: float | None  # also None where it follows the updates: see `clips_updates`
    model_clip: float | None
    model_clip_slope: float
    model_clip_max: float | None
    noise: float
    update_clip_multiple: float | None = None
    model_clip_follows: bool = False
    noise_multiple: float | None = None
    liars: int = 0  # as `weighing.weigh` takes it; 0 leaves every claim whole
    parameters: int = 0  # how many values get noise; format 1 does not say
    believed: int = 0  # as `weighing.weigh` takes it. Unless it is 0, a client's weight also rises slowly.
    covers: bool = False  # whether each round's noise is accounted for against its clients' codes
    noise_calibrated: bool = False
    narrows: bool = False  # whether a client's own clip follows its last update

    @property
    def follows_updates(self) -> bool:
        return self.update_clip_follows or self.model_clip_follows or self.noise_follows

    @property
    def clips_updates(self) -> bool:
        return self.update_clip is not None or self.update_clip_follows

    @property
    def update_clip_follows(self) -> bool:
        return self.update_clip_multiple is not None

    @property
    def noise_follows(self) -> bool:
        return self.noise_multiple is not None

    @classmethod
    def resolve(cls, settings: AggregationSettings, start: State, private: bool = False) -> Self:
        """Fix a new run's bounds. `start` holds the trainable tensors of the model before round 1."""
        # An update's norm would leak from a private run, as it gets no noise. A TopAgg ballot has no norm.
        may_follow = not private and settings.rule != "topagg"
        update_follows, model_follows, noise_follows = (
            may_follow and value == "auto"
            for value in (settings.update_clip, settings.model_clip, settings.noise)
        )
        scale = max(norm(start.values()), SMALLEST_SCALE)

        def number(value: float | str, auto: float) -> float | None:
            return {"auto": auto * scale, "off": None}[value] if isinstance(value, str) else value

        slope = settings.model_clip_slope
        if slope is None:
            slope = AUTO_MODEL_CLIP_SLOPE * scale if settings.model_clip == "auto" else 0.0
        count = sum(tensor.numel() for tensor in start.values())
        return cls(
            None if update_follows else number(settings.update_clip, AUTO_UPDATE_CLIP),
            number(settings.model_clip, AUTO_MODEL_CLIP),
            slope,
            settings.model_clip_max,
            number(settings.noise, AUTO_NOISE / math.sqrt(count)) or 0.0,
            update_clip_multiple=AUTO_UPDATE_MULTIPLE if update_follows else None,
            model_clip_follows=model_follows and settings.model_clip_slope is None,
            noise_multiple=AUTO_NOISE / math.sqrt(count) if noise_follows else None,
            parameters=count,
        )

    def with_defences(self, settings: Settings, convex: bool) -> Self:
        """These bounds with the rules on claims, and the noise over the codes, that the settings ask for.

        A `convex` run keeps bounds that an attack on one round cannot move in later ones, for its proof.
        """
        aggregation, watermark = settings.aggregation, settings.watermark
        has_noise = aggregation.noise not in ("off", 0) or settings.privacy is not None
        covers = watermark.enabled and watermark.has_code and has_noise
        is_auto = covers and aggregation.noise == "auto" and not settings.privacy
        bounds = self
        if is_auto and convex:
            training, clients = settings.training, settings.clients.per_round or len(settings.clients.members)
            travel = training.lr * (training.steps or STEPS_AN_EPOCH * training.epochs)
            bounds = replace(self, noise=CONVEX_NOISE * travel / clients, noise_multiple=None)
        return replace(
            bounds,
            liars=aggregation.liars or 0,
            believed=0 if aggregation.liars == 0 else BELIEVED,
            covers=covers,
            noise_calibrated=is_auto and not convex,
            narrows=covers and not convex,
        )

    def vote(self, length: float) -> float:
        """An update's norm as it counts towards the typical norm. It never falls as the norm grows."""
        if not self.covers or length in (0, math.inf):
            return length
        reach = 2 ** (VOTE_BITS - 1) - 1
        level = math.ceil(VOTES_AN_OCTAVE * math.log2(length))
        return float(2 ** (min(max(level, -reach), reach) / VOTES_AN_OCTAVE))

    def clip_at(self, typical: float) -> float | None:
        """The update clip of a round in which the larger of M_{t-1} and M_t is `typical`."""
        return self.update_clip if self.update_clip_multiple is None else self.update_clip_multiple * typical

    def rho(self, round: int, travelled: float = 0.0) -> float | None:
        """The model clip. Without `travelled`, the least that it can be in that round."""
        if self.model_clip is None:
            return None
        grown = self.model_clip + self.model_clip_slope * round + travelled * self.model_clip_follows
        return min(grown, self.model_clip_max or math.inf)

    def sigma(self, first_typical: float) -> float:
        """The noise on each weight, given M_1. It never falls as M_1 grows, and is at most `noise`.

        M_1 is rounded down to a power of two, so that a small shift of it seldom changes the noise at all.
        """
        if self.noise_multiple is None:
            return self.noise
        rounded = 2.0 ** (math.frexp(first_typical)[1] - 1) if first_typical else 0.0
        return min(self.noise, self.noise_multiple * rounded) if first_typical < math.inf else self.noise


def typical_norm(votes: Iterable[float]) -> float:
    """Give the lower median of the norms, which even half of the voters cannot raise. Without a vote, 0."""
    return statistics.median_low(list(votes) or [0.0])


def typical_norm_range(votes: Iterable[float], attackers: int) -> tuple[float, float]:
    """The least and the most that the typical norm is if any `attackers` votes change, go or are added."""
    ranked = sorted(votes)
    middle = (len(ranked) - 1) // 2
    return (
        ranked[middle - attackers] if middle - attackers >= 0 else 0.0,
        ranked[middle + attackers] if 0 <= middle + attackers < len(ranked) else math.inf,
    )
