"""Python values as JSON and tensors, and back. Nothing is unpickled, imported or called to build them."""

import copy
import random
import sys
import sysconfig
from abc import ABC
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NoReturn

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import Parameters

from fedwitness.errors import InputError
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
}


class Lost:
    """Stands for a value that a resumed run could not get back. The app may replace it, but not use it."""

    __slots__ = ("kind", "where")
    kind: str
    where: str

    def __init__(self, where: str, kind: str) -> None:
        object.__setattr__(self, "where", where)
        object.__setattr__(self, "kind", kind)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"The run cannot resume without {self.where}, which was made during the run and cannot be built "
            "again. Make it in the strategy's constructor. If it holds state, give it state_dict and "
            "load_state_dict methods."
        )

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = __call__ = __iter__ = __len__ = __bool__ = _refuse


def pack(value: Any, tensors: State, inner: Callable[[Any], Any] | None = None) -> Any:
    """Turn a value into JSON, with its tensors put in `tensors` by digest. Raises TypeError on other types.

    `inner` packs the value's parts, in place of this function.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        tensors[name := digest({"": value})] = value.detach().cpu().contiguous()
        return ["tensor", name]
    kind, parts = _parts(value)
    return [kind, [inner(part) if inner else pack(part, tensors) for part in parts]]


def unpack(packed: Any, tensors: State) -> Any:
    """Rebuild the value that `pack` stored."""
    if not isinstance(packed, list):
        return packed
    kind, parts = packed
    if kind == "tensor":
        return tensors[parts].clone()
    return BUILDERS[kind]([unpack(part, tensors) for part in parts])


def restored(present: Any, packed: Any, tensors: State, where: str = "", held: Collection[int] = ()) -> Any:
    """Unpack an attribute, into the `present` object where others may hold a reference to that.

    `where` names it in a refusal. `held` has the ids of the tensors that an optimiser steps.
    """

    def restore(old: Any, packed: Any, where: str, in_place: bool = False) -> Any:
        old = None if isinstance(old, Lost) else old
        if not isinstance(packed, list):
            return packed
        kind, parts = packed
        if kind in ("opaque", "inert"):
            return old if _kind_of(old) == parts[0] else Lost(where, parts[0])
        if kind == "state":
            if not (access := _state_access(old)):
                return Lost(where, kind)
            access[1](unpack(parts[0], tensors))
            return old
        if kind == "enum":
            members = getattr(type(old) if _kind_of(old) == parts[0] else _named(parts[0]), "__members__", {})
            return members[parts[1]] if parts[1] in members else Lost(where, parts[0])
        if kind == "object":
            is_same = _kind_of(old) == parts[0]
            made = type(old) if is_same else _named(parts[0])
            if not (isinstance(made, type) and _is_record(made)):
                return Lost(where, parts[0])
            fields = {k: restore(getattr(old, k, None), v, f"{where}.{k}") for k, v in parts[1].items()}
            return _filled(old if is_same else None, made, fields)
        if kind in MAPPINGS:
            pairs = [(restore(None, key, where), item) for _, (key, item) in parts]
            known = old if isinstance(old, dict) else {}
            value = BUILDERS[kind]([(k, restore(known.get(k), v, f"{where}[{k!r}]")) for k, v in pairs])
        elif kind in COLLECTIONS:
            known = dict(enumerate(old)) if isinstance(old, list | tuple | deque) else {}
            value = BUILDERS[kind](
                [restore(known.get(at), v, f"{where}[{at}]") for at, v in enumerate(parts)]
            )
        else:
            value = unpack(packed, tensors)
        return _put(old, value, in_place or id(old) in held)

    return restore(present, packed, where, in_place=True)


def _put(old: Any, value: Any, in_place: bool) -> Any:
    """Unless `in_place`, only a parameter is written to: other parts may share one starting value."""
    if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor) and value.shape == old.shape:
        if not (in_place or (old.requires_grad and old.is_leaf)):
            return value.to(old.device)
        old.data = value.to(old.device)
        return old
    if not (isinstance(old, dict | set | list | deque) and isinstance(old, type(value))):
        return value
    if not in_place and type(old) is type(value) and not isinstance(old, deque):
        return value
    target = old if in_place else copy.copy(old)  # which keeps a default factory, or a greatest length
    target.clear()
    target.update(value) if isinstance(target, dict | set) else target.extend(value)
    return target


def _filled(old: Any, kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    made = old if old is not None else kind() if kind is SimpleNamespace else object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(made, name, value)  # a dataclass may be frozen
    return made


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


def pack_attribute(value: Any, tensors: State, inert: tuple[type, ...] = (), *outer: int) -> Any:
    """As `pack`, for any value. Of one that cannot be stored, or is `inert`, it keeps only the type.

    An optimiser, a module, an accountant or a random generator gives its state, and a record its fields.
    """

    def inner(part: Any) -> Any:
        return pack_attribute(part, tensors, inert, id(value), *outer)

    if isinstance(value, (Lost, *inert)) or id(value) in outer:
        return ["inert", [_kind_of(value)]]
    if isinstance(value, Enum):
        return ["enum", [_kind_of(value), value.name]]
    with suppress(*UNSTORABLE):
        if access := _state_access(value):
            return ["state", [pack(access[0](), tensors)]]
        if not isinstance(value, (torch.Tensor, Array, Parameters, dict)) and _is_record(type(value)):
            return ["object", [_kind_of(value), {name: inner(each) for name, each in _fields(value).items()}]]
        return pack(value, tensors, inner)
    return ["opaque", [_kind_of(value)]]


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    state = object.__getstate__(record)  # its attributes, or those and its slots
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]


def _is_record(kind: type) -> bool:
    """Whether its fields are all that there is to it. A library's object may hold files, threads or data."""
    if kind is SimpleNamespace or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    bases = [each for each in kind.__mro__ if each not in (object, ABC, Generic)]
    return bool(bases) and all(is_dataclass(each) or _is_the_apps(each.__module__) for each in bases)


@cache
def _is_the_apps(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    libraries = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    return module == "__main__" or bool(file and not any(map(Path(file).is_relative_to, libraries)))


def _kind_of(value: Any) -> str:
    return value.kind if isinstance(value, Lost) else f"{type(value).__module__}:{type(value).__qualname__}"


def _named(name: str) -> Any:
    """The class of that name, if the program has defined it by now."""
    module, _, path = name.partition(":")
    return reduce(lambda outer, part: getattr(outer, part, None), path.split("."), sys.modules.get(module))


def _state_access(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState | torch.Generator):
        return value.get_state, value.set_state
    return (value.state_dict, value.load_state_dict) if hasattr(value, "load_state_dict") else None
