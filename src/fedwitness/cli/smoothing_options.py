"""The options that `certify` and `predict` share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

PANEL = "Smoothing"


class BoundName(StrEnum):
    """The confidence bounds that can be chosen."""

    clopper_pearson = "clopper-pearson"
    hoeffding = "hoeffding"


class DeviceName(StrEnum):
    """The choices of `--device`."""

    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Sigma = Annotated[
    float | None,
    typer.Option(
        help="Noise on each trained weight. Default: aggregation.noise if it is a number, or 0.01.",
        rich_help_panel=PANEL,
    ),
]
Samples = Annotated[
    int | None,
    typer.Option(
        help="Noisy models that bound the vote; a further tenth select the class. Default: 1000, or 100 for "
        "a large network.",
        rich_help_panel=PANEL,
    ),
]
Alpha = Annotated[float, typer.Option(help="Chance of error for each example.", rich_help_panel=PANEL)]
VoteBound = Annotated[BoundName, typer.Option(help="How the votes are bounded.", rich_help_panel=PANEL)]
Device = Annotated[DeviceName, typer.Option(help="Where the models run.")]
PublicKeys = Annotated[
    list[Path] | None,
    typer.Option(
        "--public-key", metavar="FILE.pem", help="For exports: a key that you trust, for each run in order."
    ),
]
CopyFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--copy",
        metavar="FILE",
        help="A marked copy in place of the unmarked model: once for each run, in any order, or the folder "
        "from `release --every-group`.",
    ),
]
TrustModelCode = Annotated[
    bool, typer.Option("--trust-model-code", help="Run the model code that came with an export.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
