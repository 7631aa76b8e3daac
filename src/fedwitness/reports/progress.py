"""A finished round, as a line of progress."""

from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.spending import rounded_up
from fedwitness.reports.terminal import progress


def show_round(checkpoint: Checkpoint, rounds: int | None, group: int | None = None) -> None:
    """Print a finished round's line of progress."""
    accuracy = "" if checkpoint.accuracy is None else f"accuracy {checkpoint.accuracy:.1%}, "
    if isinstance(success := checkpoint.facts.get("attack_success"), float):
        accuracy += f"attack success {success:.1%}, "
    if isinstance(epsilon := checkpoint.facts.get("epsilon"), float):
        accuracy += f"epsilon {rounded_up(epsilon)}, "
    updates = len(checkpoint.contributions)
    planned = f"/{rounds}" if rounds else ""
    label = "" if group is None else f"group {group}: "
    progress(
        f"{label}round {checkpoint.round}{planned}: {accuracy}{updates} updates, {checkpoint.seconds:.1f} s"
    )
