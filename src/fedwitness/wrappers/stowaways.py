"""The global model's weights inside a message's settings, where no mark would be put on them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedwitness.errors import InputError
from fedwitness.server.issuer import Issuer

TELLING = 8  # so many different weights in a row are in no other value by chance


def refuse_stowaways(contents: Mapping[str, Any], issuer: Issuer) -> None:
    """Raise InputError if a value holds a layer's unmarked weights, as numbers or among its bytes."""
    layout = issuer.run.layout
    if not (layout and (blobs := set(_blobs(contents)))):
        return
    for name in map(layout.coded, layout.carriers):
        first = issuer.reference[name].flatten()[:TELLING].numpy()
        forms = first.tobytes(), first.astype(np.float64).tobytes()
        if len(set(first)) == TELLING and any(form in blob for form in forms for blob in blobs):
            raise InputError(
                f"The strategy sends the weights of {name} among a message's settings. They would leave "
                "unmarked, so it cannot be wrapped. Have clients take them from the message's arrays."
            )


def _blobs(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, list) and value and isinstance(value[0], float):
        yield np.array(value, np.float64).tobytes()
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _blobs(part)
