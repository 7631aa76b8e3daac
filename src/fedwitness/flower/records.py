"""A model's state as a Flower record, and back."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from io import BytesIO
from tokenize import TokenError

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from numpy.lib import format as npy

from fedwitness.tensors import State

HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
MOST_HEADER_BYTES = 4096  # a numeric array of 64 axes needs fewer
NUMPY = Array(np.empty(0)).stype  # how Flower labels an array in NumPy's file format
RELEASE = "query.release"  # the type of the message with a site's final copy
RECEIPTS = "receipts"  # a record of the built-in loop's replies
# Between the server and a site, beside the records of a user's own app, which never sees it.
OUR_RECORD = "fedwitness"


def carries_arrays(message: Message) -> bool:
    """Whether the message holds any array with data."""
    records = message.content.array_records.values() if message.has_content() else ()
    return any(array.data for record in records for array in record.values())


def records_with(content: RecordDict, keys: Collection[str]) -> dict[str, ArrayRecord]:
    """The array records that have all of these keys, such as a model's, whatever else they hold."""
    return {name: each for name, each in content.array_records.items() if all(key in each for key in keys)}


def to_record(state: Mapping[str, torch.Tensor]) -> ArrayRecord:
    """Convert a state to the record that Flower would make, with only one copy of the values."""
    record = ArrayRecord()
    for name, tensor in state.items():
        storable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no bfloat16
        values = storable.detach().cpu().contiguous().numpy()
        header = BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(values))
        data = header.getvalue() + values.reshape(-1).data
        record[name] = Array(str(values.dtype), values.shape, NUMPY, data)
    return record


def from_record(record: Mapping[str, Array]) -> State:
    """Decode a record into tensors of their own. Raises ValueError on all but well-formed numeric arrays.

    The record may be hostile: nothing is unpickled, and no more is allocated than it really holds.
    """
    state = {}
    for name, array in record.items():
        try:
            state[name] = torch.from_numpy(_decode(array))
        except (
            ValueError,
            TypeError,
            LookupError,
            SyntaxError,
            TokenError,
            RuntimeError,
            MemoryError,
        ) as error:
            raise ValueError(f"array {name!r:.80} is malformed: {error!s:.200}") from error
    return state


def _decode(array: Array) -> np.ndarray:
    data = array.data
    version = npy.read_magic(BytesIO(data[: npy.MAGIC_LEN]))
    if array.stype != NUMPY or version not in HEADER_READERS:
        raise ValueError("unknown format")
    first = npy.MAGIC_LEN + 2 * version[0]  # the header's length takes two or four bytes
    end = first + int.from_bytes(data[npy.MAGIC_LEN : first], "little")
    shape, fortran_order, dtype = _parsed(version, data[npy.MAGIC_LEN : min(end, MOST_HEADER_BYTES)])
    if dtype.kind not in "biufc":
        raise ValueError(f"its type, {dtype}, is not numeric")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - end:
        raise ValueError("its header does not match its size")
    values = np.frombuffer(data, dtype, offset=end)
    return values.reshape(shape, order="F" if fortran_order else "C").astype(dtype.newbyteorder("="), "C")


@lru_cache(maxsize=1024)
def _parsed(version: tuple[int, int], header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read a header once. NumPy does so with `ast`, which is slow, and in Python 3.11 not safe in threads."""
    return HEADER_READERS[version](BytesIO(header))
