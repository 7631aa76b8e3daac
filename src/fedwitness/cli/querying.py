"""The options of `trace` for a suspect that is read through its predictions."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError

_option = partial(typer.Option, rich_help_panel="Tracing by queries")

BlackBox = Annotated[
    bool, _option("--black-box", help="Read files through their predictions too, as for a distilled model.")
]
Queries = Annotated[
    int,
    _option(help="The most inputs to send to each suspect: 32 to 100,000. For bare labels, give about 5000."),
]
Inputs = Annotated[
    Path | None,
    _option(
        metavar="FILE",
        help="Ordinary inputs to ask about: an .npz file, images or a table. Implies --black-box.",
    ),
]
BatchSize = Annotated[int, _option(help="Images in one request.")]
Timeout = Annotated[
    float,
    _option(
        metavar="SECONDS", help="The longest that one request may take. A reply may have at most 16 MiB."
    ),
]
Retries = Annotated[
    int,
    _option(
        help="Further attempts with the same images, at most 10, after a time-out, a lost connection, or "
        "status 408, 429, 500, 502, 503 or 504."
    ),
]
TokenEnv = Annotated[
    str | None,
    _option(
        metavar="NAME",
        help="The environment variable that holds a bearer token. The token is never printed, and goes only "
        "over https or to loopback.",
    ),
]
CaFile = Annotated[
    Path | None, _option(metavar="FILE.pem", help="Certificates to trust instead of the system's.")
]
InputRange = Annotated[
    str | None,
    _option(
        metavar="BLACK,WHITE",
        help="Pixel values for an endpoint that takes floats, such as 0,255. Default: watermark.input_range.",
    ),
]
OutputName = Annotated[
    str | None,
    _option(metavar="NAME", help="The endpoint's output to read. Default: scores, or else labels."),
]


def black_and_white(text: str | None) -> tuple[float, float] | None:
    """Parse `--input-range` into its two ends."""
    if text is None:
        return None
    try:
        black, white = map(float, text.split(","))
    except ValueError:
        raise InputError(f'--input-range must be two numbers, such as 0,255, not "{text}".') from None
    return black, white
