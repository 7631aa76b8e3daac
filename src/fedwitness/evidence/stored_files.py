"""Reading files of evidence, which may come from anyone. One that is too large is refused unread."""

import codecs
import hashlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fedwitness.errors import EvidenceError
from fedwitness.tensors import State

MAX_TEXT_BYTES = 64 << 20  # of source code, settings or a list of tensors: far above any real one
MAX_KEY_BYTES = 1 << 16
# Torch's name for each type of safetensors, which digests include, and its bytes.
_TYPES = {
    **{f"F{8 * size}": (f"float{8 * size}", size) for size in (2, 4, 8)},
    **{f"I{8 * size}": (f"int{8 * size}", size) for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": (f"uint{8 * size}", size) for size in (1, 2, 4, 8)},
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Read a file, or raise EvidenceError if it is too large for its kind."""
    if path.suffix == ".safetensors":
        _checked_header(path)
    elif _size(path) > limit:
        raise EvidenceError(
            f"{path} is damaged: it is larger than {limit:,} bytes, the limit for such a file."
        )
    return path.read_bytes()


def lines_of(path: Path) -> Iterator[bytes]:
    """Read the lines of an unsigned log, if it is there, up to the first that is too long."""
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(MAX_TEXT_BYTES):
                yield line.removeprefix(codecs.BOM_UTF8).strip()
                if len(line) == MAX_TEXT_BYTES:
                    return


def mapped_tensors(path: Path) -> State:
    """Map a safetensors file into memory, or raise EvidenceError."""
    import safetensors.torch

    _checked_header(path)
    try:
        return safetensors.torch.load_file(path)
    except (SafetensorError, KeyError, RuntimeError, MemoryError) as error:
        raise EvidenceError(f"{path} is damaged: {error}") from error


def mapped_arrays(path: Path) -> dict[str, Any]:
    """As `mapped_tensors`, but without torch, as NumPy's arrays.

    A type that NumPy lacks becomes a record of one field, which has the type's name.
    """
    tensors, first = _checked_header(path)
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks the rest of the header
            content, arrays = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), {}
        for name, each in tensors.items():
            kind, size = _TYPES[each["dtype"]]
            dtype = np.dtype(kind if kind in np.sctypeDict else [(kind, f"u{size}")])
            arrays[name] = np.ndarray(each["shape"], dtype, content, first + each["data_offsets"][0])
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise EvidenceError(f"{path} is damaged: {error}") from error
    return arrays


def read_tensors(path: Path) -> State:
    """Read copies of a file's tensors: a file that is mapped could change after its digest was checked."""
    return {name: tensor.clone() for name, tensor in mapped_tensors(path).items()}


def as_recorded(content: bytes, sha256: str, is_text: bool) -> bytes | None:
    """Give `content` as it was when it had that digest, or None. Git and editors change line ends."""
    forms = [content]
    if is_text:
        plain = content.replace(b"\r\n", b"\n")
        for each in plain, plain.removeprefix(codecs.BOM_UTF8):
            forms += [each, each.replace(b"\n", b"\r\n")]
    return next((form for form in forms if hashlib.sha256(form).hexdigest() == sha256), None)


def _size(path: Path) -> int:
    if not path.is_file():
        raise EvidenceError(f"{path} is missing from the evidence.")
    return path.stat().st_size


def _checked_header(path: Path) -> tuple[dict[str, Any], int]:
    """Give what the header says of each tensor, and where their bytes begin, if the file has that size."""
    size = _size(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, MAX_TEXT_BYTES, size))
    try:
        tensors = {name: each for name, each in json.loads(header).items() if name != "__metadata__"}
        declared = 8 + length + max((each["data_offsets"][1] for each in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise EvidenceError(f"{path} is damaged: it does not begin as a safetensors file does.") from None
    if size != declared:
        raise EvidenceError(
            f"{path} is damaged: it has {size:,} bytes, and its header accounts for {declared:,}."
        )
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise EvidenceError(f"{path} has {size:,} bytes, which is more than this machine's memory.")
    return tensors, 8 + length
