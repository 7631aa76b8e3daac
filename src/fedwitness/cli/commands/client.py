import re
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.site_options import Amend, Delta, Epsilon, Key, Out, Pin, ServerAddress
from fedwitness.errors import InputError
from fedwitness.reports.terminal import progress, say, timed_log
from fedwitness.signals import sigterm_as_exit


def client(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="The site's start-up kit.")],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="The site's examples, which never leave it. An own app may need none."
        ),
    ] = None,
    node_config: Annotated[
        str | None,
        typer.Option(
            metavar="'KEY=VALUE ...'",
            envvar="FEDWITNESS_NODE_CONFIG",
            help="For your own app's context.node_config, as on Flower's SuperNode.",
        ),
    ] = None,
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
    epsilon: Epsilon = None,
    delta: Delta = None,
    max_grad_norm: Annotated[
        float | None,
        typer.Option(metavar="C", help="With --epsilon: the clip on each example's gradient. Default: 1."),
    ] = None,
    secure: Annotated[
        bool | None,
        typer.Option(
            help="Send updates only in secure sums, and refuse to train in the clear. It stays in force at "
            "later starts."
        ),
    ] = None,
    min_sites: Annotated[
        int | None,
        typer.Option(
            min=2,
            metavar="N",
            envvar="FEDWITNESS_MIN_SITES",
            help="The fewest sites in any secure sum that this one joins. It implies --secure. Default: 3.",
        ),
    ] = None,
    amend: Amend = False,
    pin: Pin = None,
) -> None:
    """Take part in a federation as one site, until its final model arrives."""
    from fedwitness.deployment.common.kit import RECEIVED, Kit

    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise InputError(f"--device is auto, cpu, cuda or cuda:N, not {device}.")
    opened, out = Kit.open(kit, key, address), out or kit / RECEIVED
    with sigterm_as_exit(), timed_log():
        from fedwitness.deployment.site.app_participant import AppParticipant, kits_app, node_config_of
        from fedwitness.deployment.site.participant import Participant
        from fedwitness.deployment.site.running import take_part
        from fedwitness.deployment.site.terms import Terms

        terms = Terms(epsilon, delta, max_grad_norm, amend, pin, secure, min_sites)
        if opened.description.app:
            if device != "auto":
                raise InputError("The kit's app picks its own device. Leave out --device.")
            config = node_config_of(node_config, data)
            with kits_app(opened) as (app, code):
                site = AppParticipant(opened, app, code, config, out, keep_copies, progress, terms)
                final_model = take_part(site, patience, progress)
        elif data is None or node_config:
            raise InputError(
                "This kit is for the built-in loop, which needs --data and has no --node-config."
            )
        else:
            final_model = take_part(
                Participant(opened, data, out, device, keep_copies, progress, terms), patience, progress
            )
    if final_model:
        say(f"The final model is {final_model}")
    else:
        say(f"The run is over, and this site has already signed for its final model. Look in {out}")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(client)
