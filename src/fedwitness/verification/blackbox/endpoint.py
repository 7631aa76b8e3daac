"""A model served over the Open Inference Protocol, version 2 (KServe, Triton, MLServer and others)."""

import math
import re
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np
import numpy.typing as npt
from pydantic import BaseModel, Field, ValidationError

from fedwitness.errors import InputError
from fedwitness.verification.blackbox.answers import Predict
from fedwitness.verification.blackbox.transport import Refusal, Transport

_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_WHOLE_TYPES = {"UINT8", "UINT16", "UINT32", "UINT64", "INT16", "INT32", "INT64"}
_FLOAT_TYPES = {"FP16", "FP32", "FP64"}
_NO_METADATA = {404, 405, 501}
MAX_FIXED_BATCH = 256


class _Slot(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(max_length=8, fail_fast=True)


class _Metadata(BaseModel):
    inputs: list[_Slot] | None = Field(None, fail_fast=True)


class _Output(BaseModel):
    name: str
    data: list[Any]


class _Reply(BaseModel):
    outputs: list[_Output] = Field(min_length=1, fail_fast=True)


_Document = TypeVar("_Document", bound=BaseModel)


class Endpoint:
    """`url` is the model's own: http(s)://HOST/v2/models/NAME.

    `token_env` names the environment variable that holds a bearer token. `input_range` is what black and
    white are to an endpoint that takes floats, if not what they are to the run's model. `output` names the
    output to read, where there are several.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float = 30.0,
        retries: int = 3,
        token_env: str | None = None,
        ca_file: str | Path | None = None,
        input_range: tuple[float, float] | None = None,
        output: str | None = None,
    ) -> None:
        if input_range and not -math.inf < input_range[0] < input_range[1] < math.inf:
            raise InputError("The input range must be black and then white, with black the lower.")
        address = _model_address(url)
        self.url = str(address)
        self._transport = Transport(address, timeout, retries, token_env, ca_file)
        self._input_range, self._output = input_range, output

    def connect(self, shape: tuple[int, ...], classes: int, input_range: tuple[float, float]) -> Predict:
        """Ask the server what it takes, and return a function that queries it for the run's model."""
        slot = self._input_slot(shape)
        if slot.datatype not in _WHOLE_TYPES | _FLOAT_TYPES:
            raise InputError(
                f"The endpoint takes {self._transport.quote(slot.datatype)}, not numbers for pixels."
            )
        batched, channels_last, row = _layout(slot.shape, shape)
        most = slot.shape[0] if batched else 1
        black, white = self._input_range or input_range

        def infer(images: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
            count = len(images)
            if most > count:  # a fixed batch size has to be filled
                images = np.resize(images, (most, *shape))
            pixels = (np.moveaxis(images, 1, -1) if channels_last else images).ravel()
            data = pixels if slot.datatype in _WHOLE_TYPES else black + (white - black) * (pixels / 255)
            sent = {"shape": [len(images), *row] if batched else row, "data": data.round(8).tolist()}
            body: dict[str, Any] = {"inputs": [slot.model_dump() | sent]}
            if self._output:
                body["outputs"] = [{"name": self._output}]
            reply = self._parsed(_Reply, self._transport.request("/infer", body))
            return self._answers(reply, len(images), classes)[:count]

        def predict(images: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
            size = most if most > 0 else len(images)
            parts = [infer(images[at : at + size]) for at in range(0, len(images), size)]
            if len({part.shape[1] for part in parts}) > 1:
                raise InputError("The endpoint's answers change their shape from one request to the next.")
            return np.concatenate(parts)

        return predict

    def _input_slot(self, shape: tuple[int, ...]) -> _Slot:
        try:
            inputs = self._parsed(_Metadata, self._transport.request()).inputs
        except Refusal as refusal:
            if refusal.status not in _NO_METADATA:
                raise
            inputs = None
        if inputs and len(inputs) > 1:
            raise InputError(f"The endpoint takes {len(inputs)} inputs. Trace a function that fills them.")
        return inputs[0] if inputs else _Slot(name="input", datatype="FP32", shape=[-1, *shape])

    def _answers(self, reply: _Reply, count: int, classes: int) -> npt.NDArray[Any]:
        """The named output, or else the first with class scores, or else the first with labels."""
        found: dict[int, npt.NDArray[Any]] = {}
        for output in reply.outputs:
            try:
                if self._output in (None, output.name):
                    rows = np.array(output.data, np.float64).reshape(count, -1)
                    found.setdefault(rows.shape[1], rows)
            except (ValueError, TypeError, OverflowError):
                continue
        for width in (classes, 1):
            if width in found:
                return found[width]
        names = self._transport.quote(", ".join(output.name for output in reply.outputs))
        raise InputError(
            f"None of the endpoint's outputs ({names}) holds {classes} scores or a label for each image. "
            "For class names or another form, trace a Python function that converts them."
        )

    def _parsed(self, kind: type[_Document], document: Any) -> _Document:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "its reply"
            raise InputError(
                f"{self.url} does not follow the Open Inference Protocol. {where}: {first['msg']}."
            ) from None


def _model_address(text: str) -> httpx.URL:
    """No message repeats the address, since it may hold a password."""
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.userinfo or url.query:
        raise InputError("The address may hold no password and no query. Give a token with --token-env.")
    path = _MODEL_PATH.fullmatch(url.raw_path.decode())
    if url.scheme not in ("http", "https") or not url.host or not path or (url.port or 0) > 65535:
        raise InputError("An endpoint's address looks like https://HOST/v2/models/NAME.")
    return url.copy_with(raw_path=path[1].encode(), fragment=None)


def _layout(declared: list[int], shape: tuple[int, ...]) -> tuple[bool, bool, list[int]]:
    """Whether the input has a batch dimension, whether channels come last, and one image's shape in it."""
    rows = [(False, list(shape)), (False, [math.prod(shape)])]
    if len(shape) == 3:
        rows += [(True, [*shape[1:], shape[0]]), *([(False, list(shape[1:]))] if shape[0] == 1 else [])]
    for batched in (True, False):
        wanted = declared[batched:]
        for channels_last, row in rows:
            if len(wanted) == len(row) and all(a in (-1, b) for a, b in zip(wanted, row, strict=True)):
                if declared[0] > MAX_FIXED_BATCH and batched:
                    raise InputError(f"The endpoint demands batches of more than {MAX_FIXED_BATCH} images.")
                return batched, channels_last, row
    raise InputError(
        f"The endpoint takes inputs of shape {declared}, and the run's model {list(shape)}. "
        "Trace a Python function that converts them."
    )
