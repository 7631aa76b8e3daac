"""A tensor whose shape and type are known, and whose values are read only when they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # decodes the values at every call; the caller must not change them
    # The length and direction of a weight that the file keeps under weight normalisation.
    factors: tuple["Stored", ...] = ()
    # Set where the format keeps one layout for Linear and Conv1D layers, which torch stores transposed.
    may_be_transposed: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Tensor:
        tensor = self.read()
        return tensor if tensor.dtype == torch.float64 else tensor.float()

    def mapped(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None) -> "Stored":
        """This tensor after `change`, which gets its values as float32, or float64 if they are."""
        dtype = self.dtype if self.dtype.is_floating_point else torch.float32
        return Stored(self.shape if shape is None else shape, dtype, lambda: change(self.values()))

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], self.dtype, lambda: self.read().T)


Tensors = dict[str, Stored]
