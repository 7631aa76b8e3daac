from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwitness.cli.options import Changes
from fedwitness.errors import InputError
from fedwitness.reports.terminal import complain, progress, say_table

if TYPE_CHECKING:
    from fedwitness.evidence.sweeps import Trial


def sweep(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="What all the runs have in common.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FOLDER", help="A new or empty folder, or an earlier sweep's, whose runs are taken up."
        ),
    ],
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE,VALUE",
            help="The values to try for one setting, each as for --set. Several give every combination.",
        ),
    ] = None,
    seeds: Annotated[
        int,
        typer.Option(min=1, help="Runs of each combination, with seeds from the configuration's upwards."),
    ] = 3,
    changes: Changes = None,
) -> None:
    """Simulate every combination of some settings, with several seeds. The same command resumes it."""
    from fedwitness.settings.changes import parse_changes, parse_choices

    asked = parse_changes(changes or []), parse_choices(vary or [])

    from fedwitness.reports.progress import show_round
    from fedwitness.reports.sweep_summary import summarise_sweep
    from fedwitness.simulation.sweep import Sweep, describe

    sweep = Sweep(config, out, *asked, seeds)
    trials = sweep.plan.trials

    def announce(trial: "Trial") -> None:
        about = ", ".join(filter(None, [describe(trial.choice), f"seed {trial.seed}"]))
        progress(f"Run {trials.index(trial) + 1} of {len(trials)}: {about}")

    try:
        sweep.run(announce, lambda trial, checkpoint: show_round(checkpoint, trial.rounds))
    except KeyboardInterrupt:
        progress("Stopped. The same command goes on from the last finished round.")
        raise
    say_table(*summarise_sweep(out).table())
    progress(f"`fedwitness report {out}` draws the curves. The runs hold secret keys: keep them private.")
    if failed := [trial for trial in trials if trial.problem]:
        for trial in failed:
            complain(f"{out / trial.folder}: {trial.problem}")
        raise InputError(f"{len(failed)} of {len(trials)} runs stopped. The same command tries them again.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(sweep)
