from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import PublicKey
from fedwitness.cli.output import progress, say


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the export.")],
    public_key: PublicKey = None,
) -> None:
    """Copy what an outside auditor needs for `trace`, without the signing key or any client's data."""
    from fedwitness.evidence import paths
    from fedwitness.evidence.export import WARNING, export
    from fedwitness.evidence.reading import Evidence

    export(Evidence.open(run, public_key), out)
    say(f"The export is in {out}.")
    say(f"The auditor also needs {public_key or run / paths.PUBLIC_KEY}, which must reach them separately.")
    progress(f"warning: {WARNING}")


def register(app: typer.Typer) -> None:
    app.command()(export)
