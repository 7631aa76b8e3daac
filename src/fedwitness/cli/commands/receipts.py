from pathlib import Path
from typing import Annotated

import typer

from fedwitness.reports.terminal import say, say_json, say_table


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
            help="Print ledger_checked, and copies: a list of {run, entry, client, round, stage, digest}, "
            "as JSON.",
        ),
    ] = False,
) -> None:
    """List the copies that a site signed for, and show whether a ledger was rewritten or shortened since."""
    from fedwitness.deployment.site.receipt_book import check_ledger, find_pages

    pages = find_pages(path)
    if ledger:
        from fedwitness.evidence.groups import run_folders

        pages = check_ledger(pages, *run_folders(ledger))
    copies = [page.head.delivery for page in pages]
    if as_json:
        return say_json(
            {"ledger_checked": ledger is not None, "copies": [copy.model_dump() for copy in copies]}
        )
    rows = [[c.run[:16], str(c.round), c.stage, str(c.entry + 1), c.digest] for c in copies]
    say_table(["run", "round", "stage", "line", "digest"], rows)
    if ledger:
        last = max(copy.entry for copy in copies) + 1
        say(f"\nThe ledger is unchanged up to line {last}, the last that this site saw.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(receipts)
