"""GGUF, llama.cpp's format. The `gguf` package gives the arithmetic of each quantisation.

Its reader is not used: it maps the file, which could then change after hashing, and it trusts every count.
"""

import math
import struct
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import MAX_DIMENSIONS, MAX_NAME, Budget
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, flatten, printable

_Type, _Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
_VERSIONS = (2, 3)  # version 1 had 32-bit counts, and llama.cpp no longer reads it
_FLOATS = {
    _Type.F64: torch.float64,
    _Type.F32: torch.float32,
    _Type.F16: torch.float16,
    _Type.BF16: torch.bfloat16,
}
_SCALARS = {
    _Value.UINT8: "B",
    _Value.INT8: "b",
    _Value.UINT16: "H",
    _Value.INT16: "h",
    _Value.UINT32: "I",
    _Value.INT32: "i",
    _Value.UINT64: "Q",
    _Value.INT64: "q",
    _Value.FLOAT32: "f",
    _Value.FLOAT64: "d",
    _Value.BOOL: "?",
}


def read_gguf(content: Blob, budget: Budget) -> Contents:
    """The file's tensors and settings."""
    header = _Header(content.stream(), budget)
    header.stream.seek(len(b"GGUF"))
    if header.number("I") not in _VERSIONS:
        raise InputError("it is GGUF of an unknown version, or from a big-endian machine.")
    tensor_count, setting_count = header.number("Q"), header.number("Q")
    metadata = {header.text(): header.value(header.number("I")) for _ in range(setting_count)}
    entries = [header.tensor_entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    start = -(-header.stream.tell() // alignment) * alignment
    tensors = {name: _tensor(content, start + offset, shape, kind) for name, shape, kind, offset in entries}
    contents = flatten(tensors, "GGUF", budget)
    contents.metadata = metadata
    kinds = {kind for name, _, kind, _ in entries if tensors[name]}
    if quantised := [_Type(kind).name for kind in kinds - _FLOATS.keys()]:
        contents.notes.append(f"dequantised from {listed(sorted(quantised))}")
    if unknown := [printable(name) for name, tensor in tensors.items() if tensor is None]:
        contents.notes.append(f"left out tensors of a type that gguf cannot dequantise: {listed(unknown, 4)}")
    return contents


class _Header:
    def __init__(self, stream: BinaryIO, budget: Budget) -> None:
        self.stream = stream
        self._budget = budget

    def number(self, code: str) -> Any:
        self._budget.fields.spend()
        size = struct.calcsize(f"<{code}")
        if len(data := self.stream.read(size)) < size:
            raise EOFError("the header is cut short")
        return struct.unpack(f"<{code}", data)[0]

    def text(self) -> str:
        """The next text, cut to the length of a name. Longer ones, such as chat templates, are of no use."""
        size = self.number("Q")
        start = self.stream.read(min(size, MAX_NAME))
        self.stream.seek(size - len(start), 1)
        return start.decode(errors="replace")

    def value(self, kind: int) -> Any:
        """A number or a text. Arrays, which hold the tokeniser, are passed over."""
        if kind == _Value.STRING:
            return self.text()
        if kind != _Value.ARRAY:
            return self.number(_SCALARS[_Value(kind)])
        kind, count = self.number("I"), self.number("Q")
        if kind == _Value.STRING:
            for _ in range(count):
                self.stream.seek(self.number("Q"), 1)
        else:
            self.stream.seek(count * struct.calcsize(f"<{_SCALARS[_Value(kind)]}"), 1)
        return None

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type and offset."""
        self._budget.visits.spend()
        name, dimensions = self.text(), self.number("I")
        sizes = [self.number("Q") for _ in range(min(dimensions, MAX_DIMENSIONS + 1))]
        return name, checked_shape(sizes[::-1], self._budget), self.number("I"), self.number("Q")


def _tensor(content: Blob, start: int, shape: tuple[int, ...], code: int) -> Stored | None:
    if code not in gguf.GGML_QUANT_SIZES or not math.prod(shape):
        return None
    kind = _Type(code)
    byte_shape = gguf.quant_shape_to_byte_shape(shape or (1,), kind)
    data = content.part(start, math.prod(byte_shape))
    if dtype := _FLOATS.get(kind):
        return Stored(shape, dtype, lambda: data.tensor(dtype).reshape(shape))
    if not hasattr(gguf.quants, kind.name):  # the module has a class for each type that it can decode
        return None

    def read() -> Tensor:
        blocks = np.frombuffer(data.read(), np.uint8).reshape(byte_shape)
        return torch.from_numpy(gguf.dequantize(blocks, kind)).reshape(shape)

    return Stored(shape, torch.float32, read)
