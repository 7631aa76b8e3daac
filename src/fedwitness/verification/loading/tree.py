"""Flatten whatever a file holds into tensors with dotted names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.arrays import NPY_MAGIC, Decoder, read_npy
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import MAX_DEPTH, MAX_NAME, Budget
from fedwitness.verification.loading.pickles import InertObject, key_text
from fedwitness.verification.loading.stored import Stored, Tensors

_Children = Iterator[tuple[str, Any]]
_WORTH_A_VISIT = (Stored, InertObject, dict, list, tuple, bytes)
# Where torch's quantised modules keep their weights, which are neither parameters nor buffers.
_PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "_packed_weight_ih", "_packed_weight_hh", "param")
_CLASS_NAME = 60  # characters of it to quote in a note: enough for any real one


@dataclass
class Contents:
    """The tensors of a file, before anything is known about the model that they belong to."""

    tensors: Tensors
    form: str
    notes: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)  # a GGUF file's settings


def natural_key(name: str) -> list[tuple[int, str]]:
    """A key that sorts names by their numbers, so arr_2 comes before arr_10."""
    return [(len(part), part) if i % 2 else (0, part) for i, part in enumerate(re.split(r"([0-9]+)", name))]


def flatten(root: Any, form: str, budget: Budget) -> Contents:
    """Every tensor within `root`, under a dotted name."""
    walk = _Walk(budget)
    walk.visit(root, (), in_object=False)
    notes = ["dequantised integer weights"] if walk.decoder.saw_quantised else []
    if walk.foreign:
        notes.append(f"read Python objects as inert data: {listed(sorted(walk.foreign), 4)}")
    return Contents(walk.tensors, form, notes)


def printable(text: str) -> str:
    """The text with control characters escaped, since a suspect's words reach the terminal."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


class _Walk:
    def __init__(self, budget: Budget) -> None:
        self.tensors: Tensors = {}
        self.foreign: set[str] = set()
        self.decoder = Decoder(budget)
        self._budget = budget
        self._ancestors: set[int] = set()
        self._finished: dict[int, InertObject] = {}  # holds each object, so that its id stays its own

    def visit(self, node: Any, path: tuple[str, ...], *, in_object: bool) -> None:
        if isinstance(node, InertObject):
            node = self.decoder.decode(node)
        if isinstance(node, bytes):  # Flower keeps each array as the bytes of an .npy file
            node = read_npy(Blob.of(node), self._budget) if node.startswith(NPY_MAGIC) else None
            self.visit(node, path, in_object=in_object)
        elif isinstance(node, Stored):
            self._keep(node, path)
        elif isinstance(node, _WORTH_A_VISIT):
            self._enter(node, path, in_object=in_object or _is_foreign(node))

    def _enter(self, node: Any, path: tuple[str, ...], *, in_object: bool) -> None:
        # A loop is normal inside a Python object: trainers and configurations point back at their owners.
        if id(node) in self._ancestors or len(self._ancestors) >= MAX_DEPTH:
            if in_object:
                return
            if id(node) in self._ancestors:
                raise InputError("it holds a container that contains itself.")
            raise InputError(f"it is nested more than {MAX_DEPTH} levels deep.")
        if id(node) in self._finished:
            return
        self._ancestors.add(id(node))
        for key, child in _children(node):
            self._budget.fields.spend()
            if isinstance(child, _WORTH_A_VISIT):
                self._budget.visits.spend()
                self.visit(child, (*path, key) if key else path, in_object=in_object)
        self._ancestors.remove(id(node))
        if _is_foreign(node):
            if node.name:
                self.foreign.add(printable(node.name[:_CLASS_NAME]))
            if not _is_module(node.state):  # a layer may be used twice; other objects are read once
                self._finished[id(node)] = node

    def _keep(self, tensor: Stored, path: tuple[str, ...]) -> None:
        self._budget.tensors.spend()
        if sum(map(len, path)) > MAX_NAME:
            raise InputError(f"it has a tensor name longer than {MAX_NAME} characters.")
        name = printable(".".join(path))
        if name.count(".") >= MAX_DEPTH:
            raise InputError(f"it is nested more than {MAX_DEPTH} levels deep.")
        if name in self.tensors:
            raise InputError(f"it holds two tensors named {name}.")
        self.tensors[name] = tensor


def _is_foreign(node: Any) -> bool:
    return isinstance(node, InertObject) and node.name != "OrderedDict"


def _is_module(attributes: Any) -> bool:
    return isinstance(attributes, dict) and "_modules" in attributes and "_parameters" in attributes


def _children(node: Any) -> _Children:
    if isinstance(node, InertObject):
        yield from _object_children(node)
    elif _is_module(node):
        for registry in ("_parameters", "_buffers", "_modules"):
            yield "", node.get(registry)
        yield from ((name, node.get(name)) for name in _PACKED_ATTRIBUTES)
    elif isinstance(node, dict):
        yield from node.items()
    else:
        yield from ((str(position), item) for position, item in enumerate(node))


def _object_children(call: InertObject) -> _Children:
    yield from call.entries.items()
    yield from _children(call.items)
    match call.name, call.args, call.state:
        case "OrderedDict", [list() as pairs], _:  # as Python 2 wrote it
            yield from ((key_text(key, position), value) for position, (key, value) in enumerate(pairs))
        case "OrderedDict", _, _:
            pass
        case "ScriptObject", _, [[weight, bias], str()]:  # a quantised linear layer's packed parameters
            yield from (("0", weight), ("1", bias))
        case "ScriptObject", _, [[str(), _, _, _, [from_input, from_state]], str()]:  # a recurrent layer's
            yield from (("_packed_weight_ih", from_input), ("_packed_weight_hh", from_state))
        case _, _, [int(), int(), _, _, _, _, bool(), _, int(), str(), weight, bias, _, _, _]:
            yield from (("weight", weight), ("bias", bias))  # a quantised convolution
        case _:
            yield "", call.state
            yield "args", call.args
