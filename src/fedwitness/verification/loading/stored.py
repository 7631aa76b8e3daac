"""A tensor whose shape and type are known, and whose values are read only when they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor's shape and type, and the way to read its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # decodes the values at every call; the caller must not change them
    # The length and direction of a weight that the file keeps under weight normalisation.
    factors: tuple["Stored", ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        """Wrap a tensor that is already in memory."""
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def values(self) -> Tensor:
        """Read the values as float32, or as float64 if they are."""
        tensor = self.read()
        return tensor if tensor.dtype == torch.float64 else tensor.float()

    def mapped(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> "Stored":
        """This tensor after `change`, which gets its values as float32, or float64 if they are."""
        dtype = self.dtype if self.dtype.is_floating_point else torch.float32
        return Stored(self.shape if shape is None else shape, dtype, lambda: change(self.values()))

    def transposed(self) -> "Stored":
        """The transposed matrix, still unread."""
        return Stored(self.shape[::-1], self.dtype, lambda: self.read().T)


Tensors = dict[str, Stored]


def kept(tensors: Tensors, room: int) -> Tensors:
    """The same tensors, which stay in memory once they are read, until they fill `room` bytes."""
    held: dict[str, Tensor] = {}

    def read(name: str) -> Tensor:
        nonlocal room
        if name not in held:
            # The gaps between a strided tensor's values are held too.
            if (size := (values := tensors[name].read()).untyped_storage().nbytes()) > room:
                return values
            held[name], room = values, room - size
        return held[name]

    return {name: Stored(t.shape, t.dtype, partial(read, name)) for name, t in tensors.items()}
