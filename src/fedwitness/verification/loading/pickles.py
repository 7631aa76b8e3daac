"""Read a pickle as plain data: a call that it asks for is written down, never made.

A restricted `pickle.Unpickler` is not enough here. It lets a few bytes allocate a huge memo, and it hashes
whatever keys the file builds, which a deep or widely shared tuple turns into a crash or a hang.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import Budget


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function, which is not imported."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class InertObject:
    """What would have been an object: how to make it, and what was then put into it."""

    target: Any
    args: Any
    state: Any = None
    entries: dict[str, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the class or function that would have made it, or ""."""
        return self.target.name if isinstance(self.target, Global) else ""


@dataclass(eq=False, repr=False, slots=True)
class Reference:
    """A persistent id. Whoever knows the file's layout fills in the bytes that it stands for."""

    id: Any
    data: Blob | None = None


class ObjectKey(str):
    """Stands for a dictionary key that is neither text nor a number, and keeps it without hashing it."""

    original: Any


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_OTHER_WITH_ARGUMENT = {"PROTO", "FRAME", "GLOBAL", "INST", "PERSID", "EXT1", "EXT2", "EXT4"}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}


def read_pickle(stream: BinaryIO, budget: Budget) -> tuple[Any, list[Reference]]:
    """The next pickle in the stream, and its persistent ids. Every dictionary key becomes a string."""
    machine = _Machine()
    for opcode, argument, _ in pickletools.genops(stream):
        budget.fields.spend()
        machine.step(opcode.name, argument)
    return machine.stack.pop(), machine.references


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Reference] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _PUTS:
            if not 0 <= argument < 2**32:  # the binary protocols store it in four bytes
                raise ValueError("memo index out of range")
            self._memo[argument] = stack[-1]
        elif opcode in _GETS:
            stack.append(self._memo[argument])
        elif argument is not None and opcode not in _OTHER_WITH_ARGUMENT:
            stack.append(argument)
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode in _TUPLE_SIZES:
            stack.append(tuple(self._pop(_TUPLE_SIZES[opcode])))
        else:
            self._build(opcode, argument)

    def _build(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_marked()
            case "DUP":
                stack.append(stack[-1])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "FROZENSET" | "LIST":
                stack.append(self._pop_marked())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_marked()
                (stack[-1].items if isinstance(stack[-1], InertObject) else stack[-1]).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                entries = stack[-1].entries if isinstance(stack[-1], InertObject) else stack[-1]
                for key, value in zip(items[::2], items[1::2], strict=True):
                    entries[key_text(key, len(entries))] = value
            case "GLOBAL":
                stack.append(Global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise ValueError("a class name is not text")
                stack.append(Global(module, name))
            case "REDUCE" | "NEWOBJ":
                stack.append(InertObject(*self._pop(2)))
            case "NEWOBJ_EX":
                stack.append(InertObject(*self._pop(3)[:2]))
            case "OBJ":
                target, *args = self._pop_marked()
                stack.append(InertObject(target, args))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                self.references.append(Reference(stack.pop()))
                stack.append(self.references[-1])
            case _:
                raise ValueError(f"unexpected pickle instruction {opcode}")

    def _pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        if start < 0 or count < 0:
            raise ValueError("pickle stack underflow")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def key_text(key: Any, position: int) -> str:
    """A dictionary key as text. Any but a string or a small integer is named by its position."""
    if isinstance(key, str):
        return key
    if isinstance(key, int) and key.bit_length() < 64:  # printing a huge integer takes quadratic time
        return str(key)
    text = ObjectKey(f"#{position}")
    text.original = key
    return text
