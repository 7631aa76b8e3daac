import textwrap
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.cli.options import TimestampCa
from fedwitness.errors import EvidenceError
from fedwitness.reports.terminal import one_line, say, say_json


def check_verdict(
    bundle: Annotated[Path, typer.Argument(metavar="DIR", help="What `trace --bundle` wrote.")],
    suspect: Annotated[Path, typer.Argument(metavar="SUSPECT", help="The checkpoint that was traced.")],
    public_key: Annotated[
        Path,
        typer.Option(
            metavar="FILE.pem",
            help="The run's public key, or its 64 digits, from a source that you trust. For a run of "
            "groups, the file may hold every group's key.",
        ),
    ],
    error_bound: Annotated[
        float,
        typer.Option(
            help="The highest acceptable chance that a false bundle passes. A bundle can ask for less, "
            "never for more."
        ),
    ] = 1e-6,
    timestamp_ca: TimestampCa = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print holds, problem, accused and verdicts as JSON. Each verdict has accused, round, "
            "stage, entry, score, weights_read, allowance, basis, assumes, threshold, error_bound, "
            "tests, suspect_sha256, ledger_head, and the sentences delivery, bindings and notes.",
        ),
    ] = False,
) -> None:
    """Check one verdict without the run's secrets. Exits 0 if it holds, and 4 if it does not."""
    from fedwitness.verification.bundles import checking
    from fedwitness.verification.bundles.wording import paragraphs

    try:
        checked = checking.check_verdict(
            bundle, suspect, public_key, error_bound=error_bound, timestamp_ca=timestamp_ca
        )
    except EvidenceError as error:
        if as_json:
            say_json({"holds": False, "problem": str(error), "accused": [], "verdicts": []})
        raise
    if as_json:
        names, verdicts = [each.accused for each in checked], [each.to_json() for each in checked]
        return say_json({"holds": True, "problem": None, "accused": names, "verdicts": verdicts})
    for each in checked:
        say(f"HOLDS: the suspect carries the mark of the copy recorded for {one_line(each.accused)}.\n")
        for paragraph in paragraphs(each):
            say(
                textwrap.fill(one_line(paragraph), 100, break_on_hyphens=False, subsequent_indent="  ") + "\n"
            )


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command("check-verdict")(check_verdict)
