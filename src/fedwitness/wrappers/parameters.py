"""The classic API's `Parameters` as records, and as stand-ins that hold no weights until they are read."""

import math
from collections import UserList
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, SupportsIndex, cast

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters

from fedwitness.flower.records import NUMPY
from fedwitness.server.screening import Misfit

FLOAT32_BYTES = 4


class Codec:
    """Converts between `Parameters` and records. `raw` is FedAvgAndroid's form: float32 values, no header."""

    def __init__(self, shapes: Callable[[], list[tuple[int, ...]]], raw: bool) -> None:
        self._shapes, self._raw = shapes, raw
        self.tensor_type = "numpy.nda" if raw else NUMPY

    def parameters(self, arrays: ArrayRecord) -> Parameters:
        return Parameters(list(_Waiting(arrays.values(), self._raw)), self.tensor_type)

    def waiting(self, arrays: ArrayRecord) -> Parameters:
        """Give `Parameters` whose arrays stay on the disk until the strategy asks for them."""
        return Parameters(cast(list[bytes], _Waiting(arrays.values(), self._raw)), self.tensor_type)

    def arrays(self, parameters: Parameters, places: Iterable[int] | None = None) -> ArrayRecord:
        """Convert `Parameters` to a record. `places` says which of the tensors they are, if not all."""
        shapes, places = dict(enumerate(self._shapes())), places or range(len(parameters.tensors))
        pairs = zip(places, parameters.tensors, strict=True)
        return ArrayRecord({str(at): self._array(data, shapes.get(at)) for at, data in pairs})

    def reply(self, parameters: Parameters, parts: Callable[[], set[tuple[int, ...]]]) -> ArrayRecord:
        """Convert a reply, or raise Misfit. `parts` gives the places that a shorter reply might hold."""
        held, count = len(parameters.tensors), len(self._shapes())
        if held >= count:
            return self.arrays(parameters)
        if len(fitting := [each for each in parts() if len(each) == held]) != 1:
            raise Misfit(f"the reply holds {held} tensors, not {count}")
        return self.arrays(parameters, fitting[0])

    def _array(self, data: bytes, shape: tuple[int, ...] | None) -> Array:
        if self._raw and shape is not None and len(data) == FLOAT32_BYTES * math.prod(shape):
            return Array(np.frombuffer(data, np.float32).reshape(shape))
        return Array("", (), NUMPY, data)


class OnDemand(Parameters):
    """`Parameters` whose tensors are made when they are first read."""

    def __init__(self, make: Callable[[], list[bytes]], tensor_type: str) -> None:
        self._make, self.tensor_type = make, tensor_type

    @cached_property
    def tensors(self) -> list[bytes]:  # type: ignore[override]
        return self._make()


class _Waiting(UserList[Any]):
    """Holds arrays, and gives their bytes."""

    def __init__(self, arrays: Any = (), raw: bool = False) -> None:
        super().__init__(arrays)
        self._raw = raw

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(len(self))[at]]
        if not isinstance(item := self.data[at], Array):
            return item
        return item.numpy().astype(np.float32).tobytes() if self._raw else item.data

    def pop(self, i: SupportsIndex = -1) -> Any:
        item = self[i]
        del self.data[i]
        return item
