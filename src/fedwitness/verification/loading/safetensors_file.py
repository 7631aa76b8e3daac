"""Read safetensors from their header. The library would map a file that can change after it is hashed."""

import json
import math
from typing import Any

import torch

from fedwitness.errors import InputError
from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import MAX_INDEX_BYTES, Budget
from fedwitness.verification.loading.pieces import Piece
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import natural_key

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_PLACES = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint notes the start of each piece


def read_safetensors(content: Blob, budget: Budget) -> Tensors:
    """The tensors of a known type, by name. Those that a rank saved as part of a larger one are `Piece`s."""
    header = content.part(8, int.from_bytes(content.head(8), "little"))
    if header.size > MAX_INDEX_BYTES:
        raise InputError(f"its header is too large: the limit is {MAX_INDEX_BYTES:,} bytes.")
    entries = json.loads(header.read())
    places = json.loads((entries.pop("__metadata__", None) or {}).get(_PLACES, "{}"))
    budget.fields.spend(len(entries))
    data, tensors = content.part(8 + header.size, content.size - 8 - header.size), {}
    for name in sorted(entries, key=natural_key):
        if tensor := _tensor(entries[name], data, budget):
            tensors[name] = Piece.at(places[name]["saved_offsets"], tensor) if name in places else tensor
    return tensors


def _tensor(entry: dict[str, Any], data: Blob, budget: Budget) -> Stored | None:
    shape, (start, stop) = checked_shape(entry["shape"], budget), entry["data_offsets"]
    part, dtype = data.part(start, stop - start), _TYPES.get(entry["dtype"])
    if dtype is None:
        return None
    if part.size != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's bytes do not fit its shape")
    return Stored(shape, dtype, lambda: part.tensor(dtype).reshape(shape))
