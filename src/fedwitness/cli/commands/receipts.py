from pathlib import Path
from typing import Annotated

import typer

from fedwitness.reports.terminal import one_line, say, say_json, say_table


def receipts(
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A site's kit or output folder, or a receipts.jsonl.")
    ],
    ledger: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A ledger, its folder or an export, to hold against them."),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print ledger_checked; copies, a list of {run, entry, client, round, stage, digest, time, "
            "work}; and errands, a list of {time, work} for the messages without a model, as JSON. work is "
            "{type, digests, settings, message, fedwitness, epsilon, delta, refused}, or null.",
        ),
    ] = False,
) -> None:
    """List what a site was sent and what it ran, and show whether a ledger says otherwise."""
    from fedwitness.deployment.site.history import COLUMNS, changes_in, in_order, row_of
    from fedwitness.deployment.site.receipt_book import Errand, check_ledger, find_errands, find_pages

    errands = find_errands(path)
    pages = find_pages(path, may_be_none=bool(errands) and not ledger)
    if ledger:
        from fedwitness.evidence.groups import run_folders

        pages = check_ledger(pages, *run_folders(ledger))
    if as_json:

        def dumped(line: Errand) -> dict[str, object]:
            return line.model_dump(mode="json", include={"time", "work"})

        copies = [page.head.delivery.model_dump() | dumped(page) for page in pages]
        return say_json(
            {"ledger_checked": ledger is not None, "copies": copies, "errands": [*map(dumped, errands)]}
        )
    lines = in_order([*pages, *errands])
    say_table(COLUMNS, [*map(row_of, lines)])
    if changes := list(changes_in(lines)):
        say()
    for change in changes:
        say(one_line(change))
    if ledger:
        last = max(page.head.delivery.entry for page in pages) + 1
        say(f"\nThe ledger is unchanged up to line {last}, the last that this site saw.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(receipts)
