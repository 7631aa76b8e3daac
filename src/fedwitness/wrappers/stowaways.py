"""The global model's weights in a message's settings or riders, where no mark would be put on them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fedwitness.errors import InputError
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State, as_real

TELLING = 8  # so many different weights in a row are in no other value by chance
SAMPLE = 4096  # of a layer's values, which settle a cosine to two decimals
ALIKE = 0.9  # the cosine of a layer with its moving average, or with a client's own version, is higher


def refuse_stowaways(contents: Mapping[str, Any], issuer: Issuer) -> None:
    """Raise InputError if a value holds a layer's unmarked weights, as numbers or among its bytes."""
    if name := _found_in(set(_blobs(contents)), issuer):
        raise InputError(
            f"The strategy sends the weights of {name} among a message's settings. They would leave "
            "unmarked, so it cannot be wrapped. Have clients take them from the message's arrays."
        )


def refuse_second_model(riders: State, issuer: Issuer) -> None:
    """Raise InputError if riders hold a layer's unmarked weights, or nearly those of most marked ones."""
    weights, alike = _marked_weights(issuer), 0.0
    flat = [as_real(each).flatten().float() for each in riders.values()]
    for weight in weights.values():
        step = weight.numel() // SAMPLE | 1
        ours = weight.flatten()[::step].float()
        twins = [each[::step] for each in flat if len(each) == weight.numel()]
        if ours.any() and any(map(ours.equal, twins)):
            alike = math.inf
        elif any(abs(torch.cosine_similarity(each, ours, dim=0)) > ALIKE for each in twins):
            alike += weight.numel()
    sizes = {each.numel() for each in issuer.reference.values()}
    packed = {each.numpy().tobytes() for each in flat if len(each) not in sizes}
    if 2 * alike > sum(each.numel() for each in weights.values()) or _found_in(packed, issuer):
        raise InputError(
            "The strategy sends, beside the global model, arrays that hold its weights or nearly so. They "
            "would leave unmarked, so it cannot be wrapped."
        )


def _marked_weights(issuer: Issuer) -> State:
    layout = issuer.run.layout
    return {name: issuer.reference[name] for name in map(layout.coded, layout.carriers)} if layout else {}


def _found_in(blobs: set[bytes], issuer: Issuer) -> str | None:
    """The name of a marked tensor whose first values are in one of the blobs."""
    for name, weight in _marked_weights(issuer).items() if blobs else ():
        first = weight.flatten()[:TELLING].numpy()
        forms = (first.astype(kind).tobytes() for kind in (first.dtype, np.float32, np.float64))
        if len(set(first)) == TELLING and any(form in blob for form in forms for blob in blobs):
            return name
    return None


def _blobs(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, list) and value and isinstance(value[0], float):
        yield np.array(value, np.float64).tobytes()
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _blobs(part)
