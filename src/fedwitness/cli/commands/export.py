from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import PublicKey
from fedwitness.reports.terminal import progress, say


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder outside the run.")],
    public_key: PublicKey = None,
    incomplete: Annotated[
        bool,
        typer.Option(
            "--incomplete",
            help="Do without models that are lost or damaged. The other models' copies trace, but `ledger "
            "verify` fails.",
        ),
    ] = False,
) -> None:
    """Copy what an outside auditor needs for `trace`, without the signing key or any client's data.

    The run may be going on. The export appears whole or not at all, and each file is checked as it is copied.
    What a killed export left is removed by the next one beside it.
    """
    from fedwitness.evidence import paths
    from fedwitness.evidence.export import WARNING, export
    from fedwitness.evidence.groups import run_folders

    export(run, out, public_key, incomplete)
    keys = [public_key] if public_key else [folder / paths.PUBLIC_KEY for folder in run_folders(run)]
    wanted = f"{', '.join(map(str, keys))}{', joined in one file' * (len(keys) > 1)}"
    say(f"The export is in {out}.\nThe auditor also needs {wanted}. Send that separately.")
    progress(f"warning: {WARNING}")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(export)
