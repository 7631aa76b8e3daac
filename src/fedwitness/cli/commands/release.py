from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.reports.terminal import say


def release(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run folder.")],
    client: Annotated[str, typer.Option(metavar="NAME", help="Who gets the copy.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE.safetensors", help="Where to write it. For adapters, a folder.")
    ],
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
    """Write a marked, recorded copy of the final model for one client."""
    from fedwitness.server.release import release

    if every_group:
        from fedwitness.server.group_release import release_groups

        copies = release_groups(run, client, out, model=model_from(model), new_client=new_client)
        return say(f"Wrote {len(copies)} copies for {client} to {out}, and recorded each in its ledger.")
    release(run, client, out, model=model_from(model), new_client=new_client)
    say(f"Wrote the copy for {client} to {out}, and recorded it in the ledger.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(release)
