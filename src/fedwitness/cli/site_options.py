"""The options that `client` and `doctor` share."""

from pathlib import Path
from typing import Annotated

import typer

Key = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The site's own private key. Default: the kit's.")
]
ServerAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Reach the server here, not at its provisioned address. Its certificate must name the host.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="For receipts, the final model and supernode.log. Default: KIT/received."
    ),
]
