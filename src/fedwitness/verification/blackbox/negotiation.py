"""Finding the form of request and the batch size that a server takes, where its metadata does not say."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from fedwitness.errors import InputError
from fedwitness.verification.blackbox.transport import Refusal

logger = logging.getLogger(__name__)

# Statuses that may blame the request's form or size. KServe and MLServer give 500 when a model raises.
BLAMES_THE_REQUEST = {400, 413, 415, 422, 500}

Images = npt.NDArray[np.uint8]


@dataclass(frozen=True)
class Form:
    """How a request writes its pixels."""

    datatype: str
    binary: bool

    def __str__(self) -> str:
        return f"{self.datatype} in {'binary' if self.binary else 'JSON'}"


class Negotiator:
    """Gives one row for each image, in order, however the requests have to be cut and written.

    After a refusal, the batch's first image goes alone, in each of `forms` until one is taken. That answer
    is kept, so no image is answered twice. If it was the refused form, the size was to blame, and is halved.
    """

    def __init__(
        self, infer: Callable[[Images, Form], npt.NDArray[Any]], forms: list[Form], fixed_size: int | None
    ) -> None:
        self._infer, self._forms = infer, forms
        self._size, self._fixed = fixed_size, fixed_size is not None

    def __call__(self, images: Images) -> npt.NDArray[Any]:
        parts = []
        while len(images):
            parts.append(self._answer_some(images[: self._size]))
            images = images[len(parts[-1]) :]
        if len({part.shape[1] for part in parts}) > 1:
            raise InputError("The endpoint's answers change their shape from one request to the next.")
        return np.concatenate(parts)

    def _answer_some(self, batch: Images) -> npt.NDArray[Any]:
        first = self._forms[0]
        attempts = [(batch, first)]
        if len(batch) > 1 and not self._fixed:
            attempts.append((batch[:1], first))
        attempts += [(attempts[-1][0], form) for form in self._forms[1:]]
        refusals: dict[Form, Refusal] = {}
        for images, form in attempts:
            try:
                rows = self._infer(images, form)
            except Refusal as refusal:
                if refusal.status not in BLAMES_THE_REQUEST:
                    raise
                refusals[form] = refusal
                continue
            self._forms = [form]
            if form in refusals:
                self._size = (len(batch) + 1) // 2
                logger.warning("The endpoint refused %d images at once. Sending %d.", len(batch), self._size)
            return rows
        raise _summary(refusals)


def _summary(refusals: dict[Form, Refusal]) -> InputError:
    """One error that quotes each different refusal, since only one may name the real cause."""
    (_, first), *others = refusals.items()
    reasons = {refusal.reason: form for form, refusal in others if refusal.reason != first.reason}
    return InputError(str(first) + "".join(f"\nAs {form}, it got {why}" for why, form in reasons.items()))
