"""Options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwitness.errors import InputError

if TYPE_CHECKING:
    from torch import nn

ModelFactory = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODULE:FUNCTION",
        help="Builds the run's model, where the run cannot. MODULE is in the current folder, or a FILE.py.",
    ),
]
Changes = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting as if the file said so, such as training.lr=0.1. The value is TOML, or else "
        "text. Without one, the key is left out. It can be given several times.",
    ),
]
PublicKey = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.pem",
        help="The run's public key, from a source that you trust. An export needs it. The folder's own key "
        "cannot reveal a folder that was replaced whole.",
    ),
]
TimestampCa = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.pem",
        help="The root certificates of the timestamp authorities that you trust. Without them, a "
        "timestamp's signature is not checked.",
    ),
]


def model_from(factory: str | None) -> "nn.Module | None":
    """Build the model that `--model` names, if it is given."""
    if factory is None:
        return None
    if not (found := re.fullmatch(r"(?:([^:]+\.py)|[\w.]+):(\w+)", factory)):
        raise InputError(f'--model must be MODULE:FUNCTION, such as "net:make_model", not "{factory}".')
    from fedwitness.models.factory import call_factory

    if found[1]:
        return call_factory(f"{Path(found[1]).stem}:{found[2]}", Path(found[1]).parent.resolve())
    return call_factory(factory, Path.cwd())
