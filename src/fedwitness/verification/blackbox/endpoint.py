"""A model served over the Open Inference Protocol, version 2 (KServe, Triton, MLServer and others)."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np
import numpy.typing as npt

from fedwitness.errors import InputError
from fedwitness.verification.blackbox import wire
from fedwitness.verification.blackbox.answers import Predict
from fedwitness.verification.blackbox.negotiation import Form, Images, Negotiator
from fedwitness.verification.blackbox.transport import Refusal, Transport, address

logger = logging.getLogger(__name__)

_FORM = "https://HOST/v2/models/NAME"
_MODEL_PATH = re.compile(r"(.*/v2/models/[^/]+(?:/versions/[^/]+)?)(?:/infer)?/?")
_VERSIONED = re.compile(r"(.*/v2/models/[^/]+)/versions/([^/]+)")
_WHOLE_TYPES = {"UINT8", "UINT16", "UINT32", "UINT64", "INT16", "INT32", "INT64"}
_FLOAT_TYPES = {"BF16", "FP16", "FP32", "FP64"}
_NOT_IMPLEMENTED = 501
_NO_METADATA = {404, 405, _NOT_IMPLEMENTED}
MAX_FIXED_BATCH = 256

_Read = TypeVar("_Read")


class Endpoint:
    """A model served over the Open Inference Protocol. Only that model's address is contacted.

    Args:
        url: `http(s)://HOST/v2/models/NAME`.
        timeout: Seconds for one request.
        retries: Further attempts after one fails.
        token_env: The environment variable that holds a bearer token.
        token_header: The header that takes the token as it is, such as `api-key`, in place of a bearer's.
        headers: Further headers for every request.
        ca_file: Certificates to trust, in place of the system's.
        input_range: Black and white to an endpoint that takes floats, such as `(0, 255)`, if not the run's.
        output: The output to read, where there are several.
    """

    def __init__(
        self,
        url: str,
        *,
        timeout: float = 30.0,
        retries: int = 3,
        token_env: str | None = None,
        token_header: str | None = None,
        headers: Mapping[str, str] | None = None,
        ca_file: str | Path | None = None,
        input_range: tuple[float, float] | None = None,
        output: str | None = None,
    ) -> None:
        if input_range and not -math.inf < input_range[0] < input_range[1] < math.inf:
            raise InputError("The input range must be black and then white, with black the lower.")
        self._transport = Transport(
            _model_address(url), timeout, retries, token_env, ca_file, token_header, headers
        )
        self._input_range, self._output = input_range, output
        self._dropped_version: str | None = None

    @property
    def url(self) -> str:
        """The address that is queried. `connect` drops its version if the server implements none."""
        return self._transport.url

    def connect(self, shape: tuple[int, ...], classes: int, input_range: tuple[float, float]) -> Predict:
        """Ask the server what it takes, and return a function that queries it for the run's model."""
        declared = self._declared_input()
        slot = declared or wire.Slot(name="input", datatype="FP32", shape=[-1, *shape])
        batched, channels_last, row = _layout(slot.shape, shape)
        fixed_size = 1 if not batched else slot.shape[0] if slot.shape[0] > 0 else None
        black, white = self._input_range or input_range

        def infer(images: Images, form: Form) -> npt.NDArray[Any]:
            sent = np.resize(images, (fixed_size, *shape)) if fixed_size else images  # it has to be filled
            pixels = np.moveaxis(sent, 1, -1) if channels_last else sent
            values = pixels if form.datatype in _WHOLE_TYPES else black + (white - black) * (pixels / 255)
            given = wire.Slot(
                name=slot.name, datatype=form.datatype, shape=[len(sent), *row] if batched else row
            )
            request = wire.write_request(given, values, self._output, form.binary)
            return self._answers(self._ask(wire.read_reply, request), len(sent), classes)[: len(images)]

        # JSON goes first, since every server reads it, though not always for FP16. We do not ask whether a
        # server reads binary: KServe does, without saying so. Its models often declare no input either.
        forms = [Form(slot.datatype, binary=False), Form(slot.datatype, binary=True)]
        return Negotiator(infer, forms if declared else [*forms, Form("FP16", binary=True)], fixed_size)

    def _ask(self, read: Callable[[wire.Message], _Read], request: wire.Message | None = None) -> _Read:
        try:
            return read(self._transport.request("/infer" if request else "", request))
        except wire.Malformed as fault:
            raise InputError(f"{self.url} does not follow the Open Inference Protocol. {fault}.") from None

    def _declared_input(self) -> wire.Slot | None:
        try:
            inputs = self._ask(wire.read_inputs)
        except Refusal as refusal:
            if refusal.status not in _NO_METADATA:
                raise
            dropped = refusal.status == _NOT_IMPLEMENTED and self._drop_unimplemented_version()
            return self._declared_input() if dropped else None
        if len(inputs) > 1:
            raise InputError(f"The endpoint takes {len(inputs)} inputs. Trace a function that fills them.")
        if inputs and inputs[0].datatype not in _WHOLE_TYPES | _FLOAT_TYPES:
            raise InputError(
                f"The endpoint takes {self._transport.quote(inputs[0].datatype)}, not numbers for pixels."
            )
        return inputs[0] if inputs else None

    def _drop_unimplemented_version(self) -> bool:
        """Take the version out of the address if the server answers 501 to it, as KServe does."""
        versioned = _VERSIONED.fullmatch(self.url)
        if not versioned or self._dropped_version:
            return False
        try:  # a server that lacks only metadata must keep its version
            self._transport.request("/infer", wire.EMPTY_REQUEST)
        except Refusal as refusal:
            if refusal.status == _NOT_IMPLEMENTED:
                self._transport.url, self._dropped_version = versioned.groups()
                logger.warning(
                    "This server cannot choose a version. Querying %s, which may not be version %s.",
                    *versioned.groups(),
                )
        return self._dropped_version is not None

    def _answers(self, reply: wire.Reply, count: int, classes: int) -> npt.NDArray[Any]:
        """The named output, or else the first with class scores, or else the first with labels."""
        if self._dropped_version and reply.version not in ("", self._dropped_version):
            raise InputError(
                f"{self.url} serves version {self._transport.quote(reply.version)}, and cannot be asked for "
                f"version {self._dropped_version}. To trace what it serves, leave the version out."
            )
        for width in (classes, 1):
            for name, values in reply.outputs:
                if self._output in (None, name) and values is not None and len(values) == count * width:
                    return values.reshape(count, width)
        names = self._transport.quote(", ".join(name for name, _ in reply.outputs))
        raise InputError(
            f"None of the endpoint's outputs ({names}) holds {classes} scores or a label for each image. "
            "For class names or another form, trace a Python function that converts them."
        )


def _model_address(text: str) -> httpx.URL:
    url = address(text, _FORM)
    if not (path := _MODEL_PATH.fullmatch(url.raw_path.decode())):
        raise InputError(f"An endpoint's address looks like {_FORM}. For a language model, add --text.")
    return url.copy_with(raw_path=path[1].encode())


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
