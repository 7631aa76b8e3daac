"""A model's tensors without their values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedwitness.evidence.entries import Shapes
from fedwitness.tensors import State


def shapes_of(state: Mapping[str, Tensor]) -> Shapes:
    """Give each tensor's dtype and shape, as the ledger records them."""
    return {name: (str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in state.items()}


def blank(shapes: Shapes) -> State:
    """Zeros of those types and shapes, which take no memory."""
    zeros = {name: torch.zeros((), dtype=getattr(torch, dtype)) for name, (dtype, _) in shapes.items()}
    return {name: zeros[name].expand(shape) for name, (_, shape) in shapes.items()}
