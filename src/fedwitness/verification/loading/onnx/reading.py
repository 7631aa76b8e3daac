"""From an ONNX file to named tensors, within the budget."""

import io
from typing import Any

import onnx

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_DEPTH, Budget
from fedwitness.verification.loading.onnx.graph import Graph
from fedwitness.verification.loading.onnx.weights import weights_in
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, flatten, printable


def read_onnx(file: Blob, folder: Folder, budget: Budget) -> Contents:
    """The weights of an ONNX file."""
    budget.held_bytes.spend(file.size)
    content = bytes(file.read())
    _count_fields(io.BytesIO(content), len(content), onnx.ModelProto.DESCRIPTOR, budget, 0)
    graph = Graph(onnx.load_model_from_string(content).graph, folder, budget)
    weights, unknown = weights_in(graph)
    tensors, notes = {name: Stored.of(tensor) for name, tensor in weights.items()}, []
    if unknown:
        notes.append(
            f"did not decode the weights of these operators: {listed(map(printable, sorted(unknown)))}"
        )
    if graph.saw_quantised:
        notes.append("dequantised integer weights")
    contents = flatten(tensors, "ONNX model", budget)
    contents.notes += notes
    return contents


def _count_fields(stream: io.BytesIO, end: int, message: Any, budget: Budget, depth: int) -> None:
    """Pay for every field before protobuf parses any: two bytes on disk can be a whole message in memory."""
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested more than {MAX_DEPTH} levels deep.")
    while stream.tell() < end:
        budget.fields.spend()
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == 0:
            _varint(stream)
            continue
        size = _varint(stream) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        stop = stream.tell() + size
        if stop > end:
            raise EOFError("a field is cut short")
        field = message.fields_by_number.get(number)
        if wire_type == 2 and field and field.message_type:
            _count_fields(stream, stop, field.message_type, budget, depth + 1)
        stream.seek(stop)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an integer never ends")
