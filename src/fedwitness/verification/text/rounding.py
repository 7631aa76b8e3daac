"""The unmarked model, rounded as the usual tools round a model to 4 bits.

Rounding moves a model's outputs far more than a mark does. A reference that is rounded alike shares most of
that error, which then drops out of the reading.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.watermark.layout import Layout

Rounder = Callable[[Tensor], Tensor]  # of blocks of weights, one a row

# NormalFloat's levels are quantiles of a normal distribution, as the QLoRA paper defines them.
_QUANTILES = [*torch.linspace(1 - 0.9677083, 0.5, 8)[:-1], *torch.linspace(0.5, 0.9677083, 9)]
_LEVELS = torch.special.ndtri(torch.tensor(_QUANTILES))
_LEVELS /= _LEVELS[-1].clone()
_STEPS = 2048  # a table of the nearest level at so many points each side of zero is faster than a search
_NEAREST = _LEVELS[
    torch.bucketize((torch.arange(2 * _STEPS + 1) + 0.5) / _STEPS - 1, (_LEVELS[1:] + _LEVELS[:-1]) / 2)
]


def _symmetric(blocks: Tensor) -> Tensor:
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    return (blocks / step).add_(0.5).floor_().clamp_(max=7).mul_(step).nan_to_num_(0)


def _normal_float(blocks: Tensor) -> Tensor:
    size = blocks.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    places = (blocks * (_STEPS / size)).add_(_STEPS).nan_to_num_(0).int()
    return _NEAREST.to(blocks).index_select(0, places.flatten()).view_as(blocks).mul_(size)


# By the name that a note gives each: the weights in a block, and how it is rounded.
ROUNDINGS: dict[str, tuple[int, Rounder]] = {
    "llama.cpp's Q4_0": (32, _symmetric),
    "bitsandbytes' NF4": (64, _normal_float),
}


def rounded_forms(layout: Layout, state: State, rounding: str) -> Iterator[tuple[str, State]]:
    """Describe and give the `state`'s rounded weights: with any adapters merged first, and without."""
    yield f"rounded as by {rounding}", _rounded(layout, state, rounding, merged=True)
    if layout.adapters:
        yield f"on a base rounded as by {rounding}", _rounded(layout, state, rounding, merged=False)


def _rounded(layout: Layout, state: State, rounding: str, merged: bool) -> State:
    """The weights that change. A merged adapter is taken out again, so that it keeps its gradient."""
    (width, rounder), changed = ROUNDINGS[rounding], {}
    for layer in layout.layers:
        stored, adapter = state.get(name := layout.weight(layer)), layout.adapters.get(layer)
        # The tools keep embeddings and the head at more bits.
        is_kept = layer == layout.head or layer in layout.tables or (adapter and adapter.form != "plain")
        if is_kept or stored is None or stored.ndim != 2 or stored.numel() % width:
            continue
        weight = layout.upright(layer, stored).to(
            torch.float32, copy=True, memory_format=torch.contiguous_format
        )
        factors = (
            (state[adapter.b].float() * adapter.scale, state[adapter.a].float()) if adapter and merged else ()
        )
        weight = rounder((weight.addmm_(*factors) if factors else weight).view(-1, width)).view_as(weight)
        changed[name] = layout.upright(layer, weight.addmm_(*factors, alpha=-1) if factors else weight).to(
            stored
        )
    return changed
