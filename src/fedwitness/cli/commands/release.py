from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.errors import InputError
from fedwitness.reports.terminal import say


class Direction(StrEnum):
    highest = "highest"
    lowest = "lowest"


def release(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run folder, running or not.")],
    client: Annotated[str, typer.Option(metavar="NAME", help="Who gets the copy.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE.safetensors", help="Where to write it. For adapters, a folder.")
    ],
    round: Annotated[
        str | None,
        typer.Option(metavar="N|best", help="The round whose model to hand out. Default: the latest."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What the best round is best at, as `status` names it. Default: accuracy, or the run's "
            "only metric.",
        ),
    ] = None,
    direction: Annotated[
        Direction | None,
        typer.Option(help="Which value of the metric is best. Usual names, such as loss, need none."),
    ] = None,
    new_client: Annotated[
        bool,
        typer.Option(
            "--new-client",
            help="Allow a name that took no part in training. Otherwise it is taken for a typing mistake.",
        ),
    ] = False,
    every_group: Annotated[
        bool,
        typer.Option("--every-group", help="Write a copy of each group's model, into the folder --out."),
    ] = False,
    model: ModelFactory = None,
) -> None:
    """Write a marked, recorded copy of the model for one client."""
    if round not in (None, "best") and not (round.isdecimal() and len(round) < 10):
        raise InputError(f'--round takes the number of a round, or "best", not {round!r:.40}.')
    from fedwitness.server.group_release import release_groups
    from fedwitness.server.release import release

    options: dict[str, Any] = {
        "model": model_from(model),
        "new_client": new_client,
        "round": int(round) if round and round != "best" else round,
        "metric": metric,
        "direction": direction and direction.value,
        "say": say,
    }
    (release_groups if every_group else release)(run, client, out, **options)


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(release)
