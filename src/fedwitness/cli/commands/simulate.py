from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import Changes
from fedwitness.reports.terminal import progress, say


def simulate(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The run's configuration.")],
    out: Annotated[
        Path, typer.Option(metavar="RUN", help="A new or empty run folder. It holds the secret keys.")
    ],
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Go on from the last finished round, or start if there is no run yet."),
    ] = False,
    changes: Changes = None,
) -> None:
    """Train a federation on this machine, with a marked copy for every client."""
    from fedwitness.settings import load_settings
    from fedwitness.settings.changes import parse_changes

    settings = load_settings(config, parse_changes(changes or []))

    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.reading import Evidence
    from fedwitness.evidence.spending import privacy_statement
    from fedwitness.reports.progress import show_round
    from fedwitness.simulation.simulate import simulate

    clients = settings.clients
    groups = f", in {clients.groups} groups in turn" if clients.groups > 1 and clients.group is None else ""
    work = f"of {settings.app.path}" if settings.app else f"for {settings.rounds} rounds"
    progress(f"Simulating {len(clients.members)} clients {work}{groups}.")
    try:
        simulate(settings, out, resume, on_round=lambda each: show_round(each, settings.planned_rounds))
    except KeyboardInterrupt:
        progress("Stopped. The same command with --resume goes on from the last finished round.")
        raise
    say("\n".join(dict.fromkeys(privacy_statement(Evidence.open(each)) for each in run_folders(out))))
    say(f"The run is in {out}. It holds the secret keys: keep it private.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(simulate)
