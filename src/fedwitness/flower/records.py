"""A model's state as a Flower record, and back."""

import math
from io import BytesIO
from tokenize import TokenError

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message
from numpy.lib import format as npy

from fedwitness.tensors import State

HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
NUMPY = Array(np.empty(0)).stype  # how Flower labels an array in NumPy's file format
RELEASE = "query.release"  # the type of the message with a site's final copy
RECEIPTS = "receipts"  # a record of the built-in loop's replies
# Between the server and a site, beside the records of a user's own app, which never sees it.
OUR_RECORD = "fedwitness"


def carries_arrays(message: Message) -> bool:
    """Whether the message holds any array with data."""
    records = message.content.array_records.values() if message.has_content() else ()
    return any(array.data for record in records for array in record.values())


def to_record(state: State) -> ArrayRecord:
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


def from_record(record: ArrayRecord) -> State:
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
    stream = BytesIO(array.data)
    read_header = HEADER_READERS.get(npy.read_magic(stream))
    if array.stype != NUMPY or read_header is None:
        raise ValueError("unknown format")
    shape, fortran_order, dtype = read_header(stream)
    if dtype.kind not in "biufc":
        raise ValueError(f"its type, {dtype}, is not numeric")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(array.data) - stream.tell():
        raise ValueError("its header does not match its size")
    values = np.frombuffer(array.data, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran_order else "C").astype(dtype.newbyteorder("="), "C")
