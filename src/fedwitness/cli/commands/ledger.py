from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import PublicKey, TimestampCa
from fedwitness.errors import EvidenceError, InputError
from fedwitness.phrases import listed
from fedwitness.reports.terminal import one_line, progress, say, say_csv, say_json, spreadsheet_text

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
    from fedwitness.evidence.run_folder import RunFolder
    from fedwitness.evidence.timestamps import load_roots

    ledgers, roots = [], load_roots(timestamp_ca)
    try:
        for folder in run_folders(run):
            with _naming(folder, run):
                evidence = RunFolder.open(folder, public_key)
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


class Stage(StrEnum):
    train = "train"
    evaluate = "evaluate"
    release = "release"


def list_copies(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, running or not, or an export.")],
    client: Annotated[str | None, typer.Option(metavar="NAME", help="Only this client's copies.")] = None,
    round: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this round's copies.")] = None,
    stage: Annotated[Stage | None, typer.Option(help="Only the copies of this stage.")] = None,
    public_key: PublicKey = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print copies as JSON, each with client, group, entry, time, round, stage, model, marked, "
            "receipt, digest, code and settings.",
        ),
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the same columns as CSV.")] = False,
) -> None:
    """List who got which copy, and when."""
    from fedwitness.evidence.copies import Sending, sendings
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.run_folder import RunFolder

    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    given = {"client": client, "round": round, "stage": stage and stage.value}
    wanted = {name: value for name, value in given.items() if value is not None}
    folders, copies, names = run_folders(run), list[Sending](), set[str]()
    for group, folder in enumerate(folders):
        with _naming(folder, run):
            evidence = RunFolder.open(folder, public_key)
            copies += sendings(evidence, group if len(folders) > 1 else None, **wanted)
            names |= evidence.clients.keys()
    if client is not None and client not in names:  # an empty list would say that it got nothing
        raise InputError(f"The run has no client {client!r}. It has {listed(sorted(names)) or 'none'}.")
    if len(folders) > 1:
        copies.sort(key=lambda copy: copy.time)
    if as_json:
        return say_json({"copies": list(map(vars, copies))})
    if as_csv:
        rows = ((vars(copy) | {"client": spreadsheet_text(copy.client)}).values() for copy in copies)
        return say_csv([field.name for field in fields(Sending)], rows)
    # The name comes last, so that no name can shift a column.
    row = "{:<25}  " + "{:>5}  " * (len(folders) > 1) + "{:>7}  {:>5}  {:<8}  {:<6}  {:<7}  {:<12}  {}"
    lines = [
        row.format(
            "time",
            *["group"] * (len(folders) > 1),
            "line",
            "round",
            "stage",
            "marked",
            "receipt",
            "digest",
            "client",
        )
    ]
    for copy in copies:
        group_cell = [] if copy.group is None else [copy.group]
        facts = "yes" if copy.marked else "no", "signed" if copy.receipt else "-", copy.digest[:12]
        cells = copy.time, *group_cell, copy.entry + 1, copy.round, copy.stage, *facts, copy.client
        lines.append(one_line(row.format(*cells)))
    say("\n".join(lines))


def timestamp(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, running or not, or an export.")],
    url: Annotated[str, typer.Option(help="The RFC 3161 authority. It is sent one hash, and nothing else.")],
    public_key: PublicKey = None,
    timestamp_ca: TimestampCa = None,
) -> None:
    """Have an outside authority sign the time at which the ledger stood as it does now."""
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.run_folder import RunFolder
    from fedwitness.evidence.timestamps import load_roots, stamp

    roots = load_roots(timestamp_ca)
    for folder in run_folders(run):
        made = stamp(RunFolder.open(folder, public_key), url, roots)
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
    ledger = typer.Typer(
        help="Check a run's evidence, list its copies, or have it timestamped.", no_args_is_help=True
    )
    ledger.command()(verify)
    ledger.command("list")(list_copies)
    ledger.command()(timestamp)
    app.add_typer(ledger, name="ledger")
