from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import PublicKey
from fedwitness.errors import EvidenceError
from fedwitness.reports.terminal import progress, say, say_json

NOTICEABLE_ENTRIES = 10_000  # from here the check takes a second or more, so it says that it is working


def verify(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or an export.")],
    public_key: PublicKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check every signature and every stored file. Exits 4 if any was tampered with."""
    from fedwitness.evidence.checking import check_everything
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.reading import Evidence

    ledgers = []
    try:
        for folder in run_folders(run):
            with _naming(folder, run):
                evidence = Evidence.open(folder, public_key)
                if len(evidence.entries) > NOTICEABLE_ENTRIES:
                    progress(f"Checking {len(evidence.entries):,} signatures.")
                ledgers.append(check_everything(evidence))
    except EvidenceError as error:
        if as_json:
            say_json({"intact": False, "problems": str(error).splitlines(), "ledgers": []})
        raise
    if as_json:
        say_json({"intact": True, "problems": [], "ledgers": [asdict(checked) for checked in ledgers]})
        return
    for checked in ledgers:
        say(f"The evidence in {checked.folder} is intact.")
        for name in ("entries", "rounds", "clients", "copies", "receipts", "models", "head", "public_key"):
            say(f"  {name.replace('_', ' '):<12}{getattr(checked, name)}")
        if checked.torn_last_line:
            say("An unfinished last line, as a crash leaves, was ignored. Resuming the run removes it.")
    if public_key is None:
        say("This trusts the folder's own key. To rule out a replaced folder, give --public-key.")


@contextmanager
def _naming(group: Path, run: Path) -> Iterator[None]:
    try:
        yield
    except EvidenceError as error:
        raise error if group == run else EvidenceError(f"{group}: {error}") from None


def register(app: typer.Typer) -> None:
    ledger = typer.Typer(help="Check a run's evidence.", no_args_is_help=True)
    ledger.command()(verify)
    app.add_typer(ledger, name="ledger")
