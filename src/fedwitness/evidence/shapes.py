"""A model's tensors without their values."""

from collections.abc import Mapping
from typing import Any

from fedwitness.evidence.entries import Shapes
from fedwitness.tensors import State, type_name


def shapes_of(state: Mapping[str, Any]) -> Shapes:
    """Give each tensor's dtype and shape, as the ledger records them."""
    return {name: (type_name(t), tuple(t.shape)) for name, t in state.items()}


def blank(shapes: Shapes) -> State:
    """Zeros of those types and shapes, which take no memory."""
    import torch

    zeros = {name: torch.zeros((), dtype=getattr(torch, dtype)) for name, (dtype, _) in shapes.items()}
    return {name: zeros[name].expand(shape) for name, (_, shape) in shapes.items()}
