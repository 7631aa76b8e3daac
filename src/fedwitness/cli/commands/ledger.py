from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import PublicKey, TimestampCa
from fedwitness.errors import EvidenceError
from fedwitness.reports.terminal import one_line, progress, say, say_json

NOTICEABLE_ENTRIES = 10_000  # from here the check takes a second or more, so it says that it is working
SHOWN = (
    "entries",
    "rounds",
    "clients",
    "copies",
    "receipts",
    "timestamps",
    "models",
    "pruned",
    "head",
    "public_key",
)


def verify(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or an export.")],
    public_key: PublicKey = None,
    timestamp_ca: TimestampCa = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print intact, problems and ledgers as JSON. Each ledger has folder, entries, rounds, "
            "clients, copies, receipts, timestamps, models, pruned, head, public_key and "
            "torn_last_line.",
        ),
    ] = False,
) -> None:
    """Check every signature and every stored file. Exits 4 if any was tampered with."""
    from fedwitness.evidence.checking import check_everything
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.reading import Evidence
    from fedwitness.evidence.timestamps import load_roots

    ledgers, roots = [], load_roots(timestamp_ca)
    try:
        for folder in run_folders(run):
            with _naming(folder, run):
                evidence = Evidence.open(folder, public_key)
                if len(evidence.entries) > NOTICEABLE_ENTRIES:
                    progress(f"Checking {len(evidence.entries):,} signatures.")
                ledgers.append(check_everything(evidence, roots))
    except EvidenceError as error:
        if as_json:
            say_json({"intact": False, "problems": str(error).splitlines(), "ledgers": []})
        raise
    if as_json:
        say_json({"intact": True, "problems": [], "ledgers": [asdict(checked) for checked in ledgers]})
        return
    for checked in ledgers:
        say(f"The evidence in {checked.folder} is intact.")
        for name in SHOWN:
            say(f"  {name.replace('_', ' '):<12}{getattr(checked, name)}")
        if checked.torn_last_line:
            say("An unfinished last line, as a crash leaves, was ignored. Resuming the run removes it.")
    if not roots and any(checked.timestamps for checked in ledgers):
        say("The timestamps are for these lines. To check who signed them, give --timestamp-ca.")
    if public_key is None:
        say("This trusts the folder's own key. To rule out a replaced folder, give --public-key.")


def timestamp(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, running or not, or an export.")],
    url: Annotated[str, typer.Option(help="The RFC 3161 authority. It is sent one hash, and nothing else.")],
    public_key: PublicKey = None,
    timestamp_ca: TimestampCa = None,
) -> None:
    """Have an outside authority sign the time at which the ledger stood as it does now."""
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.reading import Evidence
    from fedwitness.evidence.timestamps import load_roots, stamp

    roots = load_roots(timestamp_ca)
    for folder in run_folders(run):
        made = stamp(Evidence.open(folder, public_key), url, roots)
        say(one_line(f"Lines 1 to {made.line} of {folder} existed by {made.moment}, says {made.authority}."))
    if not roots:
        say("Its signature was not checked. To check it, give --timestamp-ca.")


@contextmanager
def _naming(group: Path, run: Path) -> Iterator[None]:
    try:
        yield
    except EvidenceError as error:
        raise error if group == run else EvidenceError(f"{group}: {error}") from None


def register(app: typer.Typer) -> None:
    """Add this module's commands to `app`."""
    ledger = typer.Typer(help="Check a run's evidence, or have it timestamped.", no_args_is_help=True)
    ledger.command()(verify)
    ledger.command()(timestamp)
    app.add_typer(ledger, name="ledger")
