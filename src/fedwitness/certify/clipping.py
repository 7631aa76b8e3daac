"""Norm clipping, of a client's update and of the whole model (CRFL)."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import State, norm

# The "auto" values, as multiples of the starting model's norm, so that they suit models of any size.
AUTO_UPDATE_CLIP = 0.5
AUTO_MODEL_CLIP = 3.0
AUTO_MODEL_CLIP_SLOPE = 0.1
AUTO_NOISE = 0.005  # of the norm of one round's noise
SMALLEST_SCALE = 4.0  # a model that starts near zero still has to grow


def clip(tensors: State, bound: float | None) -> tuple[State, float]:
    """Shrink `tensors`, as one vector, to a norm of at most `bound`. Also returns the norm before."""
    length = norm(tensors.values())
    if bound is None or length <= bound:
        return tensors, length
    # Rounding to the tensors' own types must not carry the result past the bound.
    factor = bound / length * (1 - max(1e-6, *(torch.finfo(t.dtype).eps for t in tensors.values())))
    return {name: (tensor.double() * factor).to(tensor.dtype) for name, tensor in tensors.items()}, length


@dataclass(frozen=True)
class Bounds:
    """The settings' clipping and noise as plain numbers. None is no bound."""

    update_clip: float | None
    model_clip: float | None
    model_clip_slope: float
    model_clip_max: float | None
    noise: float

    @classmethod
    def resolve(cls, settings: AggregationSettings, start: State) -> Self:
        """`start` holds the trainable tensors of the model before round 1."""
        scale = max(norm(start.values()), SMALLEST_SCALE)

        def number(value: float | str, auto: float) -> float | None:
            return {"auto": auto * scale, "off": None}[value] if isinstance(value, str) else value

        slope = settings.model_clip_slope
        if slope is None:
            slope = AUTO_MODEL_CLIP_SLOPE * scale if settings.model_clip == "auto" else 0.0
        count = sum(tensor.numel() for tensor in start.values())
        return cls(
            number(settings.update_clip, AUTO_UPDATE_CLIP),
            number(settings.model_clip, AUTO_MODEL_CLIP),
            slope,
            settings.model_clip_max,
            number(settings.noise, AUTO_NOISE / math.sqrt(count)) or 0.0,
        )

    def rho(self, round: int) -> float | None:
        if self.model_clip is None:
            return None
        return min(self.model_clip + self.model_clip_slope * round, self.model_clip_max or math.inf)
