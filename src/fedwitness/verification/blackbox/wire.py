"""The Open Inference Protocol's messages: JSON, perhaps followed by tensors in binary."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from pydantic import BaseModel, Field, ValidationError

JSON_LENGTH = "Inference-Header-Content-Length"
_JSON = {"Content-Type": "application/json"}
_ELEMENTS = {
    "BOOL": "u1",
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": "<u2",  # the upper half of an FP32; NumPy has no such type
}


class Malformed(Exception):
    """Says how a reply breaks the protocol."""


class Slot(BaseModel):
    """The name, type and shape of a model's input."""

    name: str
    datatype: str
    shape: list[int] = Field(max_length=8, fail_fast=True)


class _Metadata(BaseModel):
    inputs: list[Slot] | None = Field(None, fail_fast=True)


class _Parameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0)


class _Output(BaseModel):
    name: str
    datatype: str = ""
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Reply(BaseModel):
    model_version: Any = None
    outputs: list[_Output] = Field(min_length=1, fail_fast=True)


@dataclass(frozen=True)
class Message:
    """The body and headers of a request or a reply."""

    content: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Reply:
    """A decoded reply: the model's version, and its outputs by name."""

    version: str
    outputs: list[tuple[str, npt.NDArray[np.float64] | None]]  # flat, or None where they are no numbers


EMPTY_REQUEST = Message(b'{"inputs":[]}', _JSON)


def write_request(slot: Slot, values: npt.NDArray[Any], output: str | None, binary: bool) -> Message:
    """Encode a request. A binary one asks for a binary reply, which an FP16 output always needs."""
    given = slot.model_dump()
    document: dict[str, Any] = {"inputs": [given]}
    if output:
        document["outputs"] = [{"name": output} | ({"parameters": {"binary_data": True}} if binary else {})]
    if not binary:
        given["data"] = values.round(8).ravel().tolist()
        return Message(_dumped(document), _JSON)
    if slot.datatype == "BF16":
        values = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    tensor = values.astype(_ELEMENTS[slot.datatype]).tobytes()
    given["parameters"] = {"binary_data_size": len(tensor)}
    head = _dumped(document | {"parameters": {"binary_data_output": True}})
    return Message(head + tensor, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))})


def read_inputs(metadata: Message) -> list[Slot]:
    """The inputs that a model's metadata declares."""
    return _parsed(_Metadata, metadata.content).inputs or []


def read_reply(message: Message) -> Reply:
    """Decode a reply. Only bytes that arrived are read, and no declared shape or size is allocated."""
    content = message.content
    length = message.headers.get(JSON_LENGTH, str(len(content)))
    if not re.fullmatch(r"[0-9]{1,18}", length) or int(length) > len(content):
        raise Malformed(f"{JSON_LENGTH} is not a length within the reply")
    at = int(length)
    reply = _parsed(_Reply, content[:at])
    outputs = []
    for output in reply.outputs:
        size = output.parameters.binary_data_size if output.parameters else None
        if output.data is not None:
            outputs.append((output.name, _numbers(output.data)))
        elif size is None or size > len(content) - at:
            raise Malformed("An output's data is missing or cut short")
        else:
            outputs.append((output.name, _decoded(content[at : at + size], output.datatype)))
            at += size
    if at != len(content):
        raise Malformed("The reply holds bytes that belong to no output")
    return Reply(str(reply.model_version or ""), outputs)


def _decoded(tensor: bytes, datatype: str) -> npt.NDArray[np.float64] | None:
    if datatype == "BYTES":
        return _numbers(_strings(tensor))
    if datatype not in _ELEMENTS:
        return None
    if len(tensor) % np.dtype(_ELEMENTS[datatype]).itemsize:
        raise Malformed(f"An output ends in the middle of a number of type {datatype}")
    values = np.frombuffer(tensor, _ELEMENTS[datatype])
    if datatype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(invalid="ignore"):  # a signalling NaN; the caller refuses any NaN
        return values.astype(np.float64)


def _strings(tensor: bytes) -> list[bytes]:
    """Split a BYTES tensor, in which each string follows its length in four bytes."""
    strings, end = [], 0
    while end < len(tensor):
        start = end + 4
        end = start + int.from_bytes(tensor[end:start], "little")
        if end > len(tensor):
            raise Malformed("An output ends in the middle of a string")
        strings.append(tensor[start:end])
    return strings


def _numbers(data: list[Any]) -> npt.NDArray[np.float64] | None:
    """The data as a flat array, or None if it holds no numbers. Strings of digits count."""
    try:
        return np.array(data, np.float64).ravel()
    except (ValueError, TypeError, OverflowError):
        return None


def _dumped(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


_Document = TypeVar("_Document", bound=BaseModel)


def _parsed(kind: type[_Document], text: bytes) -> _Document:
    try:
        return kind.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise Malformed(f"{'.'.join(map(str, first['loc'])) or 'Its reply'}: {first['msg']}") from None
    except (ValueError, RecursionError):
        raise Malformed("Its reply is not JSON") from None
