"""The unmarked model, rounded as the usual tools round a model to 4 bits.

Rounding moves a model's outputs far more than a mark does. A reference that is rounded alike shares most of
that error. What is left comes from the weights that a code tips over to the next level. Those move by a whole
level, in the code's direction, so they show the code more strongly than the copy itself did.
"""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.watermark.layout import Layout

# Given blocks of weights, one a row, it returns the function that rounds values to those blocks' levels.
Rounder = Callable[[Tensor], Callable[[Tensor], Tensor]]

# The means of six equally likely slices of a standard normal, which stand for a code's values.
NUDGES = (-1.5, -0.68, -0.21, 0.21, 0.68, 1.5)

# NormalFloat's levels are quantiles of a normal distribution, as the QLoRA paper defines them.
_SHARES = torch.cat([torch.linspace(1 - 0.9677083, 0.5, 8)[:-1], torch.linspace(0.5, 0.9677083, 9)])
_LEVELS = torch.special.ndtri(_SHARES) / torch.special.ndtri(_SHARES[-1])
_STEPS = 2048  # a table of the nearest level at so many points each side of zero is faster than a search
_POINTS = (torch.arange(2 * _STEPS + 1) + 0.5) / _STEPS - 1
_NEAREST = _LEVELS[torch.bucketize(_POINTS, (_LEVELS[1:] + _LEVELS[:-1]) / 2)]


def _symmetric(blocks: Tensor) -> Callable[[Tensor], Tensor]:
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    return lambda values: (values / step).add_(0.5).floor_().clamp_(-8, 7).mul_(step).nan_to_num_(0)


def _normal_float(blocks: Tensor) -> Callable[[Tensor], Tensor]:
    size = blocks.abs().amax(1, keepdim=True).clamp_(min=1e-30)

    def rounded(values: Tensor) -> Tensor:
        places = (values * (_STEPS / size)).add_(_STEPS).nan_to_num_(0).clamp_(0, 2 * _STEPS).int()
        return _NEAREST.to(values).index_select(0, places.flatten()).view_as(values).mul_(size)

    return rounded


# By the name that a note gives each: the weights in a block, and how it is rounded.
ROUNDINGS: dict[str, tuple[int, Rounder]] = {
    "llama.cpp's Q4_0": (32, _symmetric),
    "bitsandbytes' NF4": (64, _normal_float),
}


class Rounding:
    """One way to round the whole `state`: with any adapters `merged` first, or only the base under them."""

    def __init__(self, layout: Layout, state: State, tool: str, merged: bool) -> None:
        self._layout, self._state, self._merged = layout, state, merged
        self._width, self._rounder = ROUNDINGS[tool]
        self.description = f"{'rounded' if merged else 'on a base rounded'} as by {tool}"

    def weights(self) -> State:
        """The rounded state."""
        return self._state | {
            self._layout.weight(layer): self._as_stored(layer, self._rounder(blocks)(blocks))
            for layer, blocks in self._blocks()
        }

    def expected(self, amplitudes: Mapping[str, float]) -> tuple[State, dict[str, Tensor]]:
        """The mean rounded state of copies with such codes, and how far each weight follows its code.

        The second has, for each carrier that is rounded with its code, a slope for each value of its weight.
        """
        layout, state, slopes = self._layout, dict(self._state), {}
        for layer, blocks in self._blocks():
            rounded, stored = self._rounder(blocks), self._state[name := layout.weight(layer)]
            if not (self._merged and amplitudes.get(layer)):
                state[name] = self._as_stored(layer, rounded(blocks))
                continue
            shape = layout.upright(layer, stored).shape
            spread = (amplitudes[layer] * self._spread(layer, blocks)).expand(shape).reshape(blocks.shape)
            total, slope = torch.zeros_like(blocks), torch.zeros_like(blocks)
            for nudge in NUDGES:
                total += (outcome := rounded(torch.add(blocks, spread, alpha=nudge)))
                slope.add_(outcome, alpha=nudge / sum(each**2 for each in NUDGES))
            state[name] = self._as_stored(layer, total / len(NUDGES))
            slopes[layer] = layout.upright(layer, slope.div_(spread).nan_to_num_(0, 0, 0).view(shape)).to(
                stored
            )
        return state, slopes

    def _blocks(self) -> Iterator[tuple[str, Tensor]]:
        layout = self._layout
        for layer in layout.layers:
            stored, adapter = self._state.get(layout.weight(layer)), layout.adapters.get(layer)
            # The tools keep embeddings and the head at more bits.
            is_kept = layer == layout.head or layer in layout.tables or (adapter and adapter.form != "plain")
            if not (is_kept or stored is None or stored.ndim != 2 or stored.numel() % self._width):
                weight = self._with_adapter(layer, layout.upright(layer, stored).float(), 1)
                yield layer, weight.reshape(-1, self._width)

    def _as_stored(self, layer: str, blocks: Tensor) -> Tensor:
        """The layer's weight. A merged adapter is taken out again, since the model still runs it."""
        stored = self._state[self._layout.weight(layer)]
        weight = self._with_adapter(layer, blocks.view(self._layout.upright(layer, stored).shape), -1)
        return self._layout.upright(layer, weight).to(stored)

    def _with_adapter(self, layer: str, weight: Tensor, sign: int) -> Tensor:
        if not (self._merged and (adapter := self._layout.adapters.get(layer))):
            return weight
        factors = self._state[adapter.b].float(), self._state[adapter.a].float()
        return weight.addmm(*factors, alpha=sign * adapter.scale)

    def _spread(self, layer: str, like: Tensor) -> Tensor:
        """How far a code of amplitude 1 moves the layer's upright weights, as a standard deviation."""
        if not (adapter := self._layout.adapters.get(layer)):
            return like.new_ones(())
        return adapter.scale * self._state[adapter.down].float().norm(dim=int(adapter.flipped), keepdim=True)
