import itertools
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError

DEFAULT_FOLDER = "fedwitness-demo"


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"A new or empty folder. Default: {DEFAULT_FOLDER}.")
    ] = None,
) -> None:
    """Train on sample images, leak a copy, trace it and certify a model. Needs no download."""
    if out is None:
        names = (f"{DEFAULT_FOLDER}-{n}" if n > 1 else DEFAULT_FOLDER for n in itertools.count(1))
        out = next(path for path in map(Path, names) if not path.exists())
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. The demo needs one of its own.")

    from fedwitness.cli.tour import tour

    tour(out)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(demo)
