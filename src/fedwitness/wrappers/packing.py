"""Python values as JSON and tensors, and back. Only the types listed here are ever built: no pickle."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters

from fedwitness.tensors import State, digest

UNSTORABLE = (TypeError, ValueError, RuntimeError)  # the last includes a value that contains itself

# A subclass comes before its base.
MAPPINGS = {t.__name__: t for t in (ArrayRecord, MetricRecord, ConfigRecord, Counter, OrderedDict, dict)}
COLLECTIONS = {t.__name__: t for t in (list, tuple, set, frozenset, deque)}
BUILDERS: dict[str, Any] = {
    **{name: lambda pairs, kind=kind: kind(dict(pairs)) for name, kind in MAPPINGS.items()},
    **COLLECTIONS,
    "bytes": lambda parts: parts[0].numpy().tobytes(),
    "ndarray": lambda parts: parts[0].numpy(),
    "scalar": lambda parts: parts[0][()],
    "path": lambda parts: Path(*parts),
    "Array": lambda parts: Array(*parts),
    "Parameters": lambda parts: Parameters(*parts),
    "state": lambda parts: parts[0],
}


def pack(value: Any, tensors: State) -> Any:
    """JSON that names, by digest, the tensors that it adds to `tensors`. Raises TypeError on other types."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        tensors[name := digest({"": value})] = value.detach().cpu().contiguous()
        return ["tensor", name]
    kind, parts = _parts(value)
    return [kind, [pack(part, tensors) for part in parts]]


def unpack(packed: Any, tensors: State) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, parts = packed
    if kind == "tensor":
        return tensors[parts].clone()
    return BUILDERS[kind]([unpack(part, tensors) for part in parts])


def restored(present: Any, packed: Any, tensors: State) -> Any:
    """The packed value, put into the `present` object where others may hold a reference to that."""
    value = unpack(packed, tensors)
    if isinstance(packed, list) and packed[0] == "state":
        if not (access := _state_access(present)):
            raise TypeError("there is no object to load its state into")
        access[1](value)
    elif isinstance(present, dict | set) and isinstance(present, type(value)):
        present.clear()
        present.update(value)
    elif isinstance(present, list | deque) and isinstance(present, type(value)):
        present.clear()
        present.extend(value)
    elif isinstance(present, torch.Tensor) and getattr(value, "shape", None) == present.shape:
        present.data = value.to(present.device)
    else:
        return value
    return present


def _parts(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, bytes):
        return "bytes", [torch.from_numpy(np.frombuffer(value, np.uint8).copy())]
    if isinstance(value, np.ndarray):
        return "ndarray", [torch.from_numpy(value.copy())]
    if isinstance(value, np.generic):
        return "scalar", [np.asarray(value)]
    if isinstance(value, Path):
        return "path", [str(value)]
    if isinstance(value, Array):
        return "Array", [value.dtype, value.shape, value.stype, value.data]
    if isinstance(value, Parameters):
        return "Parameters", [list(value.tensors), value.tensor_type]
    for name, kind in MAPPINGS.items():
        if isinstance(value, kind):
            return name, list(value.items())
    if type(value) in COLLECTIONS.values():
        return type(value).__name__, list(value)
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def pack_attribute(value: Any, tensors: State) -> Any:
    """As `pack`, but an optimiser, a module, an accountant or a random generator gives its state."""
    if access := _state_access(value):
        return ["state", [pack(access[0](), tensors)]]
    return pack(value, tensors)


def _state_access(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state, value.set_state
    return (value.state_dict, value.load_state_dict) if hasattr(value, "load_state_dict") else None
