from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import EvidenceError, InputError
from fedwitness.reports.terminal import say, say_json
from fedwitness.reports.units import size
from fedwitness.settings.evidence import DEFAULT_KEEP, MOST_KEEP


def prune(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run folder.")],
    keep: Annotated[
        float,
        typer.Option(
            help="The share of each old model to keep, up to 0.5. More traces a more worn leak. A model of "
            "under 100,000 values may keep up to 5,000."
        ),
    ] = DEFAULT_KEEP,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and change nothing.")
    ] = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print dry_run and runs as JSON. Each run has folder, models, bytes_freed, problems and "
            "why_not.",
        ),
    ] = False,
) -> None:
    """Free disk by keeping only a part of each old model. Every recorded copy still traces. It is final."""
    from fedwitness.evidence.groups import run_folders
    from fedwitness.evidence.pruning import prune_run

    if not 0 < keep <= MOST_KEEP:
        raise InputError(f"--keep must be above 0 and at most {MOST_KEEP}, not {keep}.")
    results = [prune_run(folder, keep, dry_run) for folder in run_folders(run)]
    if as_json:
        say_json({"dry_run": dry_run, "runs": [asdict(each) for each in results]})
    else:
        for each in results:
            done = f"{len(each.models):,} models of {each.folder}, which frees {size(each.bytes_freed)}."
            if each.why_not:
                say(f"{each.folder} is left whole: {each.why_not}.")
            else:
                say(f"This would prune {done}" if dry_run else f"Pruned {done}")
        if any(each.models for each in results):
            say(
                "Their copies still trace, with lower scores. A worn one may not, nor one behind an endpoint."
            )
    if problems := [problem for each in results for problem in each.problems]:
        raise EvidenceError("\n  ".join(["These models were not pruned:", *problems]))


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(prune)
