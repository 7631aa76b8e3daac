import re
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.site_options import Key, Out, ServerAddress
from fedwitness.errors import InputError
from fedwitness.reports.terminal import progress, say
from fedwitness.signals import sigterm_as_exit


def client(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="The site's start-up kit.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="The site's examples, which never leave it.")],
    out: Out = None,
    key: Key = None,
    address: ServerAddress = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    patience: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="SECONDS", help="For a silent server. Default: 120, or a day once it has answered."
        ),
    ] = None,
    keep_copies: Annotated[bool, typer.Option("--keep-copies", help="Save every round's copy too.")] = False,
) -> None:
    """Take part in a federation as one site, until its final model arrives."""
    from fedwitness.deployment.common.kit import RECEIVED, Kit

    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"--device is auto, cpu, cuda or cuda:N, not {device}.")
    opened, out = Kit.open(kit, key, address), out or kit / RECEIVED
    with sigterm_as_exit():
        from fedwitness.deployment.site.participant import Participant
        from fedwitness.deployment.site.running import take_part

        final_model = take_part(
            Participant(opened, data, out, device, keep_copies, progress), patience, progress
        )
    if final_model:
        say(f"The final model is {final_model}")
    else:
        say(f"The run is over, and this site has already signed for its final model. Look in {out}")


def register(app: typer.Typer) -> None:
    app.command()(client)
