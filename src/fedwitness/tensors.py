"""A model's state as a plain mapping, and the few operations that every layer of the product needs."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fedwitness.errors import InputError

if TYPE_CHECKING:  # commands that only read evidence import this module, and do without torch
    import torch
    from torch import Tensor, nn

State = dict[str, "Tensor"]


class LazyState(Mapping[str, "Tensor"]):
    """A state that makes a tensor anew at each look-up, so that a large model is never whole in memory."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names, self._make = names, make

    def __getitem__(self, name: str) -> Tensor:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def state_of(model: nn.Module) -> State:
    """A CPU copy of the model's `state_dict` that shares no memory with it."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()
    }


def as_real(tensor: Tensor) -> Tensor:
    """The tensor, or a complex one with a last axis for its real and imaginary parts."""
    import torch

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
    return math.hypot(*map(_length, tensors))


def _length(tensor: Tensor) -> float:
    wide = (part.double() for part in parts_of(as_real(tensor.detach())))
    return math.sqrt(sum(float(part.dot(part)) for part in wide))


def parts_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """The values, in parts that stay in the cache: widening a whole large tensor costs 8 times as much."""
    flat, size = tensor.reshape(-1), 1 << (24 if tensor.is_cuda else 16)
    return flat.split(size) if len(flat) > size else (flat,)


def in_float64(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Apply an elementwise function in float64, and round back. Only a small part is wide at a time."""
    result = tensor.new_empty(tensor.shape)
    for out, part in zip(parts_of(result), parts_of(tensor), strict=True):
        out.copy_(function(part.double()))
    return result


def digest(state: Mapping[str, Any], read: Callable[[str], Tensor] | None = None) -> str:
    """SHA-256 of names, dtypes, shapes and values: the same whatever file or message carries them.

    `read` gives the tensor for each of the state's names, in place of the state's own. NumPy's arrays
    have the digest of the tensors that they stand for.
    """
    sha = hashlib.sha256()
    for name in sorted(state):
        values = (read or state.__getitem__)(name)
        if hasattr(values, "detach"):
            values = as_real(values.detach()).cpu().contiguous()
        sha.update(f"{name}\0{type_name(values)}\0{','.join(map(str, values.shape))}\0".encode())
        if math.prod(values.shape):  # an empty tensor may have strides that cannot be viewed as bytes
            sha.update(_bytes_of(values))
    return sha.hexdigest()


def type_name(values: Any) -> str:
    """Give torch's name for the type of a tensor, or of an array from `stored_files.mapped_arrays`."""
    (name,) = getattr(values.dtype, "names", None) or [str(values.dtype).removeprefix("torch.")]
    return str(name)


def _bytes_of(values: Any) -> Any:
    if not hasattr(values, "detach"):
        return values.ravel().view("u1").data
    import torch

    return values.reshape(-1).view(torch.uint8).numpy().data


def pick_device(name: str = "auto") -> torch.device:
    """Give the device that a setting names. "auto" is CUDA where there is one."""
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device is "{name}", but torch finds no CUDA device here. Use "auto" or "cpu".')
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (cards := torch.cuda.device_count()):
        raise InputError(f'device is "{name}", but the cards here are numbered from 0 to {cards - 1}.')
    return device
