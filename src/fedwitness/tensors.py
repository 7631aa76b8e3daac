"""A model's state as a plain mapping, and the few operations that every layer of the product needs."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from fedwitness.errors import InputError

State = dict[str, Tensor]


def state_of(model: nn.Module) -> State:
    """A CPU copy of the model's `state_dict` that shares no memory with it."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()
    }


def as_real(tensor: Tensor) -> Tensor:
    """The tensor, or a complex one with a last axis for its real and imaginary parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def trainable_names(model: nn.Module) -> list[str]:
    """The tensors that count in norms and get noise: no buffers, nothing frozen."""
    return [name for name, p in model.named_parameters() if p.requires_grad]


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each further name of a shared parameter, its first name."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if first[id(parameter)] != name}


def size_in_bytes(state: Mapping[str, Tensor]) -> int:
    """Add up the bytes of a state's tensors."""
    return sum(tensor.nbytes for tensor in state.values())


def norm(tensors: Iterable[Tensor]) -> float:
    """The L2 norm of all the tensors as one vector, in float64 so that huge entries cannot overflow."""
    # In parts that stay in the cache: converting a whole large tensor costs eight times as much.
    parts = (part for t in tensors for part in t.reshape(-1).split(1 << (24 if t.is_cuda else 16)))
    return math.hypot(*(float(torch.linalg.vector_norm(part, dtype=torch.float64)) for part in parts))


def digest(state: Mapping[str, Tensor], read: Callable[[str], Tensor] | None = None) -> str:
    """SHA-256 of names, dtypes, shapes and values: the same whatever file or message carries them.

    `read` gives the tensor for each of the state's names, in place of the state's own.
    """
    sha = hashlib.sha256()
    for name in sorted(state):
        tensor = as_real((read or state.__getitem__)(name).detach()).cpu().contiguous()
        dtype = str(tensor.dtype).removeprefix("torch.")
        sha.update(f"{name}\0{dtype}\0{','.join(map(str, tensor.shape))}\0".encode())
        if tensor.numel():  # an empty tensor may have strides that cannot be viewed as bytes
            sha.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return sha.hexdigest()


def pick_device(name: str = "auto") -> torch.device:
    """Give the device that a setting names. "auto" is CUDA where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device is "{name}", but torch finds no CUDA device here. Use "auto" or "cpu".')
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (cards := torch.cuda.device_count()):
        raise InputError(f'device is "{name}", but the cards here are numbered from 0 to {cards - 1}.')
    return device
