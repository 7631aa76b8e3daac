"""A model's tensors as one flat vector, which is how rules and attacks are usually written."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from fedwitness.models.running import widened
from fedwitness.tensors import State, as_real


def flattened(state: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    """The named tensors' values in a row, on the CPU and in at least float32."""
    return torch.cat([widened(as_real(state[name].detach())).flatten().cpu() for name in names])


def unflattened(vector: Tensor, like: Mapping[str, Tensor]) -> State:
    """Undo `flattened`, into tensors of the shapes in `like`."""
    reals = {name: as_real(tensor) for name, tensor in like.items()}
    parts = zip(reals.items(), vector.split([each.numel() for each in reals.values()]), strict=True)
    state = {name: part.reshape(real.shape) for (name, real), part in parts}
    return {n: torch.view_as_complex(t.clone()) if like[n].is_complex() else t for n, t in state.items()}


def described(result: object) -> str:
    """Say what a user's function returned, where that is not what it should be."""
    if isinstance(result, Tensor):
        return f"a tensor of {str(result.dtype).removeprefix('torch.')} and shape {tuple(result.shape)}"
    return "None" if result is None else f"an object of type {type(result).__name__}"


def is_real(result: object, *shapes: Sequence[int]) -> TypeGuard[Tensor]:
    """Whether the result is a dense tensor of real numbers, with one of the shapes."""
    if not isinstance(result, Tensor) or result.layout != torch.strided:
        return False
    return result.is_floating_point() and tuple(result.shape) in map(tuple, shapes)
