"""The patterns that a backdoor answers to."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.settings.attack import AttackSettings

# CRFL's four pixels, counted from the bottom right corner.
FAINT_PIXELS = ((-5, -3), (-4, -4), (-3, -5), (-3, -3))
SMALLEST_SIDE = 10  # DBA's bars for MNIST span 10 columns
PATCH_MARGIN = 2  # pixels above and to the left of A3FL's square


@dataclass(frozen=True)
class Trigger:
    """A fixed pattern of pixels or features."""

    places: tuple[tuple[int, ...], ...]  # (row, column) in every channel, or (feature,) in a table
    step: float | None  # added at each place; None paints it white

    def __call__(self, inputs: Tensor) -> Tensor:
        """A stamped copy of a batch, as the model sees it."""
        stamped = inputs.clone()
        where = (..., *torch.tensor(self.places, device=inputs.device).T)
        if self.step is None:
            stamped[where] = 1.0
        elif inputs.ndim == 4:
            stamped[where] = (inputs[where] + self.step).clamp(max=1)
        else:
            stamped[where] += self.step
        return stamped

    def part(self, index: int, parts: int) -> Self:
        """One attacker's share in DBA. Four attackers get a bar each."""
        count = len(self.places)
        first = index * count // parts
        return replace(self, places=self.places[first : max(first + 1, (index + 1) * count // parts)])


@dataclass(frozen=True, eq=False)
class Patch:
    """Values that replace a square near an image's top left corner, or the last features of a table."""

    values: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        stamped = inputs.clone()
        covered(stamped, self.values.shape[-1])[:] = self.values.to(inputs)
        return stamped


def covered(inputs: Tensor, size: int) -> Tensor:
    """A view of the part of a batch that a patch of that size replaces."""
    square = slice(PATCH_MARGIN, PATCH_MARGIN + size)
    return inputs[..., square, square] if inputs.ndim == 4 else inputs[..., -size:]


def blank_patch(size: int, input_shape: tuple[int, ...]) -> Patch:
    """Where the search for a trigger starts: grey, as in A3FL, or zeros in a table."""
    image = len(input_shape) == 3
    room = min(input_shape[1:]) - PATCH_MARGIN if image else input_shape[-1] - 1
    if size > room:
        raise InputError(f"attack.trigger_size is {size}, but these inputs have room for {max(room, 0)}.")
    return Patch(covered(torch.full((1, *input_shape), 0.5 * image), size)[0].clone())


def make_trigger(attack: AttackSettings, input_shape: tuple[int, ...]) -> Trigger:
    """The attack's fixed trigger, for inputs of that shape. Raises InputError if it has none."""
    if attack.trigger not in ("bars", "faint"):
        raise InputError(f'The attack\'s trigger is "{attack.trigger}", and so no known, fixed pattern.')
    if len(input_shape) == 1:
        if attack.trigger == "bars":
            raise InputError('A table has no place for bars. Set attack.trigger = "faint".')
        features = tuple((feature,) for feature in range(input_shape[0])[-2:])
        return Trigger(features, attack.trigger_norm / math.sqrt(len(features)))
    channels, *sides = input_shape
    if min(sides) < SMALLEST_SIDE:
        raise InputError(f"The attack's trigger needs images of at least {SMALLEST_SIDE} pixels a side.")
    if attack.trigger == "faint":
        return Trigger(FAINT_PIXELS, attack.trigger_norm / math.sqrt(len(FAINT_PIXELS) * channels))
    # DBA's layouts for MNIST and for CIFAR-10.
    length, lower, right = (4, 3, 6) if min(sides) < 32 else (6, 4, 9)
    bars = [(row, left + at) for row in (0, lower) for left in (0, right) for at in range(length)]
    return Trigger(tuple(bars), None)
