"""Tell a file's format from its first bytes, and get its tensors out."""

import json
import math
from typing import Any, Literal

import torch

from fedwitness.errors import InputError
from fedwitness.verification.loading.archives import UNPACK, read_zip
from fedwitness.verification.loading.arrays import NPY_MAGIC, checked_shape, read_npy, read_pickled
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.distcp import is_index, read_distcp
from fedwitness.verification.loading.limits import MAX_INDEX_BYTES, Budget
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, flatten, natural_key

Format = Literal["safetensors", "zip", "pickle", "npy", "gguf", "onnx"]

HEAD = 32  # bytes that tell every format apart: the longest sign is Git LFS's 23
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.",
    b"\x1f\x8b": f"it is compressed with gzip. {UNPACK}",
    b"BZh": f"it is compressed with bzip2. {UNPACK}",
    b"\xfd7zXZ": f"it is compressed with xz. {UNPACK}",
    b"\x28\xb5\x2f\xfd": f"it is compressed with zstd. {UNPACK}",
    b"\x89HDF": "it is an HDF5 (Keras) file. Convert it to ONNX.",
}
_ONNX_SECOND_TAGS = b"\x12\x1a\x22\x28\x32\x3a\x42"  # of the fields that can follow the IR version
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def format_of(head: bytes) -> Format | None:
    """The format that a file's first bytes show, or None."""
    if head[8:9] == b"{" and head[4:8] == bytes(4):  # a JSON header, after its length in eight bytes
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith(b"GGUF"):
        return "gguf"
    if head.startswith(NPY_MAGIC):
        return "npy"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    if len(head) > 2 and head[0] == 0x08 and head[2] in _ONNX_SECOND_TAGS:  # 0x08 is the IR version's tag
        return "onnx"
    return None


def read_contents(content: Blob, folder: Folder, budget: Budget, blueprint: Blueprint) -> Contents:
    """The tensors of a file in any known format. Raises InputError, with advice, for any other."""
    head = content.head(HEAD)
    match format_of(head):
        case "safetensors":
            return read_safetensors(content, budget)
        case "zip":
            return read_zip(content, budget)
        case "npy":
            return flatten(read_npy(content, budget), "NumPy array", budget)
        case "pickle":
            root, is_torch = read_pickled(content, budget)
            if is_index(root):
                return read_distcp(root, folder, budget)
            return flatten(root, "old-style PyTorch checkpoint" if is_torch else "Python pickle", budget)
        case "gguf":
            try:
                from fedwitness.verification.loading.gguf_file import read_gguf
            except ImportError:
                raise InputError("it is a GGUF model. To read it: pip install 'fedwitness[gguf]'") from None
            return read_gguf(content, budget)
        case "onnx":
            try:
                from fedwitness.verification.loading.onnx.reading import read_onnx
            except ImportError:
                raise InputError("it is an ONNX model. To read it: pip install 'fedwitness[onnx]'") from None
            return read_onnx(content, folder, budget, blueprint)
    if not head:
        raise InputError("the file is empty.")
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(advice)
    raise InputError(
        "it is not a model file: expected safetensors, a PyTorch checkpoint, NumPy .npz, GGUF or ONNX."
    )


def read_safetensors(content: Blob, budget: Budget) -> Contents:
    """The file's tensors, from its header. The library would map a file that can change after hashing."""
    header = content.part(8, int.from_bytes(content.head(8), "little"))
    if header.size > MAX_INDEX_BYTES:
        raise InputError(f"its header is too large: the limit is {MAX_INDEX_BYTES:,} bytes.")
    entries = json.loads(header.read())
    entries.pop("__metadata__", None)
    data = content.part(8 + header.size, content.size - 8 - header.size)
    tensors = {name: _safetensor(entry, data, budget) for name, entry in entries.items()}
    contents = flatten(tensors, "safetensors", budget, ordered=False)
    contents.tensors = {name: contents.tensors[name] for name in sorted(contents.tensors, key=natural_key)}
    return contents


def _safetensor(entry: dict[str, Any], data: Blob, budget: Budget) -> Stored | None:
    shape, (start, stop) = checked_shape(entry["shape"], budget), entry["data_offsets"]
    part, dtype = data.part(start, stop - start), _SAFETENSORS_TYPES.get(entry["dtype"])
    if dtype is None:
        return None
    if part.size != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's bytes do not fit its shape")
    return Stored(shape, dtype, lambda: part.tensor(dtype).reshape(shape))
