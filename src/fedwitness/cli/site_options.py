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
Epsilon = Annotated[
    float | None,
    typer.Option(
        metavar="E",
        envvar="FEDWITNESS_EPSILON",
        help="Train by DP-SGD, within this budget for each example over all rounds and runs, whatever the "
        "server asks. From 0.1 to 1,000. It stays in force at later starts.",
    ),
]
Delta = Annotated[
    float | None,
    typer.Option(
        metavar="D",
        envvar="FEDWITNESS_DELTA",
        help="The budget's delta: well under 1 / the number of examples. Default: 1e-5.",
    ),
]
Amend = Annotated[
    bool,
    typer.Option(
        "--amend",
        help="Allow looser terms than at earlier starts: a larger epsilon or delta, another model under the "
        "same budget, fewer sites in a sum, or --no-secure. What is spent stays spent.",
    ),
]
Pin = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="FEDWITNESS_PIN",
        dir_okay=False,
        help="Refuse any code and settings but those in this TOML file. What it lacks is pinned there when "
        "first seen, so it may be new. It stays in force at later starts.",
    ),
]
