import ctypes
import platform
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.reports.terminal import progress, say, timed_log
from fedwitness.signals import sigterm_as_exit

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
LARGE_BLOCK = 4 << 20


def server(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The run's configuration.")],
    federation: Annotated[Path, typer.Option(metavar="FED", help="The folder that `provision` made.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder. One that exists is resumed.")],
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Default: the provisioned port on every interface, IPv4 and IPv6, or on loopback if the "
            "provisioned address is.",
        ),
    ] = None,
    control_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Leave the start to `flwr run`, on this loopback port."),
    ] = None,
) -> None:
    """Run the federation's server, until every site has its copy of the final model."""
    from fedwitness.settings import load_settings

    settings = load_settings(config)
    _give_back_large_blocks()
    with sigterm_as_exit(), timed_log():
        if control_port:
            from fedwitness.deployment.hosting import host

            return host(config, federation, out, listen, control_port, progress)

        from fedwitness.deployment.coordinator.final_copies import require_delivered
        from fedwitness.deployment.coordinator.serving import serve
        from fedwitness.evidence.groups import run_folders
        from fedwitness.evidence.reading import Evidence
        from fedwitness.evidence.spending import privacy_statement
        from fedwitness.reports.progress import show_round

        missed = serve(
            settings, federation, out, listen, progress, partial(show_round, rounds=settings.planned_rounds)
        )
    say("\n".join(dict.fromkeys(privacy_statement(Evidence.open(each)) for each in run_folders(out))))
    say(f"The run is in {out}. It holds the secret keys: keep it private.")
    require_delivered(missed)


def _give_back_large_blocks() -> None:
    """Have glibc return each large block to the system when it is freed.

    Left alone, it learns to keep blocks of up to 32 MB, in a heap for each thread. Flower's chunks of 5 MiB
    then leave hundreds of megabytes behind.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)
        libc.mallopt(M_TRIM_THRESHOLD, 4 * LARGE_BLOCK)  # or the heap would shrink after every small tensor


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(server)
