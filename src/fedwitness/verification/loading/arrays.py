"""Build tensors from the bytes and descriptions that torch and NumPy store, checking every size first."""

import io
import math
import re
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.verification.loading.limits import MAX_DIMENSIONS, Budget
from fedwitness.verification.loading.pickles import Call, Reference, read_pickle

NPY_MAGIC = b"\x93NUMPY"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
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


def dequantise(values: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None = None) -> Tensor:
    """(values - zero_point) * scale, with one scale for the tensor, for each channel or for each block."""
    result = values.float()
    if zero_point is not None:
        result = result - _spread(zero_point.float(), values, axis)
    return result * _spread(scale.float(), values, axis)


def _spread(factor: Tensor, values: Tensor, axis: int | None) -> Tensor:
    if factor.numel() == 1:
        return factor.reshape(())
    if factor.ndim == 1 and values.ndim > 1:
        if axis is None:
            axis = 0 if len(factor) == len(values) else 1
        factor = factor.reshape([-1 if d == axis % values.ndim else 1 for d in range(values.ndim)])
    factor = factor.reshape(*factor.shape, *[1] * (values.ndim - factor.ndim))
    if factor.ndim != values.ndim or any(
        not blocks or size % blocks for size, blocks in zip(values.shape, factor.shape, strict=True)
    ):
        raise InputError("a quantised tensor does not fit its scale or zero point.")
    for dimension, (size, blocks) in enumerate(zip(values.shape, factor.shape, strict=True)):
        if 1 < blocks < size:
            factor = factor.repeat_interleave(size // blocks, dimension)
    return factor


def checked_shape(shape: Any, budget: Budget) -> tuple[int, ...]:
    """The shape, once its values are paid for: a stride of 0 lets four bytes claim any size."""
    if len(shape) > MAX_DIMENSIONS or not all(isinstance(n, int) and 0 <= n < 2**63 for n in shape):
        raise ValueError("impossible tensor shape")
    budget.values.spend(math.prod(shape))
    return tuple(shape)


def from_numpy(array: np.ndarray) -> Tensor | None:
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        return None
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def read_npy(content: bytes, budget: Budget) -> Any:
    """A tensor or, for an array of Python objects, its pickle as data."""
    stream = io.BytesIO(content)
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    budget.fields.spend(int.from_bytes(content[8:10], "little") // 4)
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        return read_pickle(stream, budget)[0]
    if dtype.kind not in "biuf":
        return None
    flat = np.frombuffer(content, dtype, math.prod(checked_shape(shape, budget)), stream.tell())
    return from_numpy(flat.reshape(shape, order="F" if fortran_order else "C"))


def read_pickled(stream: BinaryIO, budget: Budget) -> tuple[Any, bool]:
    """A plain pickle or a torch file of the old kind, and whether it was the latter."""
    first, _ = read_pickle(stream, budget)
    if not (isinstance(first, int) and first == _LEGACY_MAGIC):
        return first, False
    _version, _system, (root, references), (keys, _) = (read_pickle(stream, budget) for _ in range(4))
    storages = [reference for reference in references if is_storage(reference)]
    widths = {storage.id[2]: _STORAGE_TYPES[storage.id[1].name].itemsize for storage in storages}
    contents = {}
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage key is not text")
        size = int.from_bytes(stream.read(8), "little") * widths[key]
        contents[key] = stream.read(size)
        if len(contents[key]) < size:
            raise EOFError("a tensor's data is cut short")
    for storage in storages:
        storage.data = contents[storage.id[2]]
    return root, True


def is_storage(reference: Reference) -> bool:
    match reference.id:
        case ["storage", _, str(), *_]:
            return True
    return False


class Decoder:
    """Recognises the calls with which torch and NumPy rebuild their arrays, and does their work itself."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.saw_quantised = False

    def decode(self, call: Call) -> Any:
        """What the call stands for (None for an array of no use to us), or itself if it is foreign."""
        args = call.args
        match call.name:
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return self._view(*args[:4])
            case "_rebuild_tensor_v3":
                dtype = _FLOAT8_TYPES.get(args[6].name)
                return None if dtype is None else self._view(args[0], args[1], args[2], args[3], dtype)
            case "_rebuild_qtensor":
                return self._quantised(self._view(*args[:4]), args[4])
            case "_rebuild_sparse_tensor":
                return self._sparse(args[1])
            case (
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor"
                | "_rebuild_device_tensor_from_numpy"
            ):
                return self._tensor(args[0])
            case "_rebuild_from_type_v2":
                return self.decode(Call(args[0], args[2]))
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

    def _tensor(self, node: Any) -> Tensor | None:
        if isinstance(node, int | float):
            return torch.tensor(node)
        decoded = self.decode(node)
        return decoded if isinstance(decoded, Tensor) else None

    def _bytes(self, node: Any) -> bytes:
        """Protocol 2 has no bytes type: it stores them as a call that encodes Latin-1 text."""
        if isinstance(node, Call):
            node = node.args[0] if node.args else b""
        self._budget.unpacked_bytes.spend(len(node))
        return node.encode("latin-1") if isinstance(node, str) else bytes(memoryview(node))

    def _view(
        self, storage: Any, offset: int, shape: Any, strides: Any, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        if isinstance(storage, Call):  # pickle.dump nests a whole torch file for each storage
            storage, _ = read_pickled(io.BytesIO(self._bytes(storage.args[0])), self._budget)
        dtype = dtype or _STORAGE_TYPES.get(storage.id[1].name)
        shape = checked_shape(shape, self._budget)
        if dtype is None or dtype.is_complex:
            return None
        if 0 in shape:
            return torch.empty(0, dtype=dtype)
        if len(strides) != len(shape) or not all(isinstance(n, int) and n >= 0 for n in (offset, *strides)):
            raise ValueError("impossible tensor strides")
        end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if end * dtype.itemsize > len(storage.data):
            raise ValueError("a tensor reaches beyond its data")
        return torch.frombuffer(storage.data, dtype=dtype, count=end).as_strided(shape, strides, offset)

    def _quantised(self, values: Tensor | None, parameters: Any) -> Tensor | None:
        scale, zero_point = self._tensor(parameters[1]), self._tensor(parameters[2])
        if values is None or scale is None:
            return None
        self.saw_quantised = True
        return dequantise(values, scale, zero_point, parameters[3] if len(parameters) > 3 else None)

    def _sparse(self, parts: Any) -> Tensor | None:
        if not (isinstance(parts[2], Call) and parts[2].name == "Size"):  # a layout other than COO
            return None
        indices, values = self._tensor(parts[0]), self._tensor(parts[1])
        shape = checked_shape(parts[2].args[0], self._budget)
        if indices is None or values is None:
            return None
        if not values.numel():
            return torch.zeros(shape, dtype=values.dtype)
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).to_dense()

    def _array(self, data: Any, dtype: Call, shape: Any, order: Any) -> Tensor | None:
        code = dtype.args[0]
        if not re.fullmatch(r"[biuf][1248]", code):
            return None
        flat = np.frombuffer(self._bytes(data), (">" if dtype.state[1] == ">" else "<") + code)
        return from_numpy(
            flat.reshape(checked_shape(shape, self._budget), order="F" if order == "F" else "C")
        )
