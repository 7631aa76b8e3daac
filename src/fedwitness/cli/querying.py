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
Queries = Annotated[int, _option(help="Images to send to each suspect. For bare labels, give about 5000.")]
Inputs = Annotated[
    Path | None,
    _option(metavar="FILE", help="Ordinary inputs to ask about: an .npz file, images or a table."),
]
BatchSize = Annotated[int, _option(help="Images in one request.")]
Timeout = Annotated[float, _option(metavar="SECONDS", help="The longest that one request may take.")]
Retries = Annotated[
    int, _option(help="Further attempts after a time-out, a lost connection or a busy server.")
]
TokenEnv = Annotated[
    str | None, _option(metavar="NAME", help="The environment variable that holds a bearer token.")
]
CaFile = Annotated[
    Path | None, _option(metavar="FILE.pem", help="Certificates to trust instead of the system's.")
]
InputRange = Annotated[
    str | None,
    _option(metavar="BLACK,WHITE", help="Pixel values for an endpoint that takes floats, if not the run's."),
]
OutputName = Annotated[str | None, _option(metavar="NAME", help="Which of the endpoint's outputs to read.")]


def black_and_white(text: str | None) -> tuple[float, float] | None:
    """Parse `--input-range` into its two ends."""
    if text is None:
        return None
    try:
        black, white = map(float, text.split(","))
    except ValueError:
        raise InputError(f'--input-range must be two numbers, such as 0,255, not "{text}".') from None
    return black, white
