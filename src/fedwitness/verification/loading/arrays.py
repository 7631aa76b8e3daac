"""Describe tensors from what torch and NumPy store, checking every size before any value is read."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import MAX_DEPTH, MAX_DIMENSIONS, Budget
from fedwitness.verification.loading.pickles import InertObject, Reference, read_pickle
from fedwitness.verification.loading.quantised import dequantised_later
from fedwitness.verification.loading.stored import Stored

NPY_MAGIC = b"\x93NUMPY"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first thing that torch pickles into an old-style file
_LEGACY_MAGIC_WITHIN = 32  # bytes: only the pickle's protocol and frame come before it
_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
    "UntypedStorage": torch.uint8,
}
_FLOAT8_TYPES = {
    name: getattr(torch, name)
    for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
}
_COMPRESSED_LAYOUTS = {
    str(layout): layout for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
# The attributes under which torchao's tensor classes, old and new, keep their integers or an inner tensor.
_TORCHAO_VALUES = ("qdata", "int_data", "float8_data")
_TORCHAO_INNER = ("tensor_impl", "original_weight_tensor")


def checked_shape(shape: Any, budget: Budget) -> tuple[int, ...]:
    """The shape, once its values are paid for: a stride of 0 lets four bytes claim any size."""
    if len(shape) > MAX_DIMENSIONS or not all(isinstance(n, int) and 0 <= n < 2**63 for n in shape):
        raise ValueError("impossible tensor shape")  # torch keeps each size in a signed 64-bit integer
    budget.pay_for(shape)
    return tuple(shape)


def _numpy_array(data: Blob, dtype: np.dtype, shape: tuple[int, ...], *, by_columns: bool) -> Stored | None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):  # torch has no wider
        return None
    native, data = dtype.newbyteorder("="), data.part(0, math.prod(shape) * dtype.itemsize)

    def read() -> Tensor:
        flat = np.frombuffer(data.read(), dtype).astype(native, copy=False)
        return torch.from_numpy(flat.reshape(shape, order="F" if by_columns else "C"))

    return Stored(shape, torch.from_numpy(np.empty(0, native)).dtype, read)


def read_npy(content: Blob, budget: Budget) -> Any:
    """A tensor or, for an array of Python objects, its pickle as data."""
    stream, npy = content.stream(), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    # Bytes 8 and 9 give the header's length. Parsing four bytes of it costs about one pickle instruction.
    budget.fields.spend(int.from_bytes(content.head(10)[8:], "little") // 4)
    shape, by_columns, dtype = read_header(stream)
    if dtype.hasobject:
        budget.held_bytes.spend(content.size)
        return read_pickle(stream, budget)[0]
    data = content.part(stream.tell(), content.size - stream.tell())
    return _numpy_array(data, dtype, checked_shape(shape, budget), by_columns=by_columns)


def read_pickled(content: Blob, budget: Budget) -> tuple[Any, bool]:
    """A plain pickle or a torch file of the old kind, and whether it was the latter."""
    stream = content.stream()
    if _LEGACY_MAGIC.to_bytes(10, "little") not in content.head(_LEGACY_MAGIC_WITHIN):
        budget.held_bytes.spend(content.size)
        return read_pickle(stream, budget)[0], False
    _magic, _version, _system, (root, references), (keys, _) = (read_pickle(stream, budget) for _ in range(5))
    storages = [reference for reference in references if is_storage(reference)]
    widths = {storage.id[2]: _STORAGE_TYPES[storage.id[1].name].itemsize for storage in storages}
    contents = {}
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage key is not text")
        size = int.from_bytes(stream.read(8), "little") * widths[key]
        contents[key] = content.part(stream.tell(), size)
        stream.seek(stream.tell() + size)
    for storage in storages:
        storage.data = contents[storage.id[2]]
    return root, True


def is_storage(reference: Reference) -> bool:
    """Whether a persistent id names one of torch's storages."""
    match reference.id:
        case ["storage", _, str(), *_]:
            return True
    return False


class Decoder:
    """Recognises the calls with which torch and NumPy rebuild their arrays, and does their work itself."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.saw_quantised = False

    def decode(self, call: InertObject) -> Any:
        """What the call stands for (None for an array of no use to us), or itself if it is foreign."""
        args = call.args
        match call.name:
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._view(*args[:4])
            case "_rebuild_tensor_v3":
                dtype = _FLOAT8_TYPES.get(args[6].name)
                return None if dtype is None else self._view(args[0], args[1], args[2], args[3], dtype)
            case "_rebuild_qtensor":
                _scheme, scale, zero_point, *axis = args[4]
                return self._quantised(self._view(*args[:4]), scale, zero_point, *axis)
            case "_rebuild_sparse_tensor":
                return self._sparse(args[0].args[0], args[1])
            case (
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor"
                | "_rebuild_device_tensor_from_numpy"
            ):
                return self._tensor(args[0])
            case "_rebuild_from_type_v2" if args[0].name == "_rebuild_wrapper_subclass":
                match args[3]:
                    case [_, {"_local_tensor": part}] | {
                        "_local_tensor": part
                    }:  # one rank's part of a DTensor
                        return self._tensor(part)
                return self._torchao(call)
            case "_rebuild_from_type_v2":
                return self.decode(InertObject(args[0], args[2]))
            case "_reconstruct" if call.target.module.startswith("numpy.") and len(call.state) == 5:
                _version, shape, dtype, fortran_order, data = call.state
                if isinstance(data, list):
                    return data
                return self._array(data, dtype, shape, "F" if fortran_order else "C")
            case "_frombuffer":
                return self._array(*args[:4])
            case "encode" if call.target.module == "_codecs" and args[0].startswith("\x93NUMPY"):
                return self._bytes(call)
        return call

    def _tensor(self, node: Any) -> Stored | None:
        if isinstance(node, int | float):
            return Stored.of(torch.tensor(node))
        decoded = self.decode(node) if isinstance(node, InertObject) else None
        return decoded if isinstance(decoded, Stored) else None

    def _bytes(self, node: Any) -> bytes:
        """The bytes that a node stands for. Protocol 2 stores them as a call that encodes Latin-1 text."""
        if isinstance(node, InertObject):
            node = node.args[0] if node.args else b""
        if isinstance(node, bytes):
            return node
        self._budget.held_bytes.spend(len(node))
        return node.encode("latin-1") if isinstance(node, str) else bytes(memoryview(node))

    def _view(
        self, storage: Any, offset: int, shape: Any, strides: Any, dtype: torch.dtype | None = None
    ) -> Stored | None:
        if isinstance(storage, InertObject):  # pickle.dump nests a whole torch file for each storage
            storage, _ = read_pickled(Blob.of(self._bytes(storage.args[0])), self._budget)
        dtype = dtype or _STORAGE_TYPES.get(storage.id[1].name)
        shape = checked_shape(shape, self._budget)
        if dtype is None:
            return None
        if 0 in shape:
            return Stored.of(torch.empty(shape, dtype=dtype))
        if len(strides) != len(shape) or not all(isinstance(n, int) and n >= 0 for n in (offset, *strides)):
            raise ValueError("impossible tensor strides")
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        data = storage.data.part(offset * dtype.itemsize, span * dtype.itemsize)
        self._budget.values.spend(max(0, span - math.prod(shape)))  # the gaps between values are read too
        return Stored(shape, dtype, lambda: data.tensor(dtype).as_strided(shape, strides))

    def _quantised(
        self, values: Stored | None, scale: Any, zero_point: Any, axis: int | None = None
    ) -> Stored | None:
        scale = self._tensor(scale)
        if values is None or scale is None:
            return None
        self.saw_quantised = True
        return dequantised_later(values, scale, self._tensor(zero_point), axis)

    def _torchao(self, call: InertObject) -> Stored | None:
        """A torchao weight, if it has one stored value for each of its own: packed ones are of no use."""
        shape, attributes = tuple(call.args[2][2]), call.args[3]
        for _ in range(MAX_DEPTH):
            if not isinstance(attributes, dict):
                break
            if name := next((name for name in _TORCHAO_VALUES if name in attributes), None):
                values = self._tensor(attributes[name])
                weight = self._quantised(values, attributes.get("scale"), attributes.get("zero_point"))
                return weight if weight and weight.shape == shape else None
            attributes = next(
                (attributes[name].args[3] for name in _TORCHAO_INNER if name in attributes), None
            )
        return None

    def _sparse(self, layout: str, parts: Any) -> Stored | None:
        count = 3 if layout in _COMPRESSED_LAYOUTS else 2  # one or two tensors of indices, then the values
        tensors = [tensor for part in parts[:count] if (tensor := self._tensor(part))]
        shape = checked_shape(parts[count].args[0], self._budget)
        if len(tensors) < count:
            return None

        def read() -> Tensor:
            *indices, values = (tensor.read().contiguous() for tensor in tensors)
            if layout not in _COMPRESSED_LAYOUTS:
                return torch.sparse_coo_tensor(indices[0], values, shape, check_invariants=True).to_dense()
            return torch.sparse_compressed_tensor(
                indices[0],
                indices[1],
                values,
                shape,
                layout=_COMPRESSED_LAYOUTS[layout],
                check_invariants=True,
            ).to_dense()

        return Stored(shape, tensors[-1].dtype, read)

    def _array(self, data: Any, dtype: InertObject, shape: Any, order: Any) -> Stored | None:
        code = dtype.args[0]
        if not re.fullmatch(r"[biuf][1248]|c8|c16", code):
            return None
        kind = np.dtype((">" if dtype.state[1] == ">" else "<") + code)
        shape = checked_shape(shape, self._budget)
        return _numpy_array(Blob.of(self._bytes(data)), kind, shape, by_columns=order == "F")
