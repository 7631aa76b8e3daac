"""What a run's ledger says of its privacy, in words."""

from decimal import ROUND_CEILING, Context

from fedwitness.evidence.entries import Spend
from fedwitness.evidence.run_record import RunRecord


def rounded_up(epsilon: float) -> str:
    """Format an epsilon with three digits, rounded up."""
    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(epsilon))):g}"


def changed_from_outside(run: RunRecord) -> bool:
    """Whether the caller of a wrapped strategy replaced the weights once training had begun."""
    return any(checkpoint.rule == "external" and checkpoint.round > 0 for checkpoint in run.checkpoints)


def privacy_statement(run: RunRecord) -> str:
    """Say what privacy the run guarantees so far."""
    if run.settings.privacy is None:
        return "Privacy: no guarantee. The run has no [privacy] table."
    spends = run.of_kind(Spend)
    if not spends:
        return "Privacy: nothing is spent yet."
    last = spends[-1]
    sentences = [
        f"Privacy: epsilon {rounded_up(last.epsilon)} at delta {last.delta:g} is spent, over {len(spends)} "
        "noisy sums. It protects a client's whole data against those who see models, not against the server."
    ]
    if last.sampling_rate < 1:
        known = rounded_up(last.epsilon_if_sampling_known)
        sentences.append(
            f"Against anyone who knows who was sampled, as the ledger shows, epsilon is {known}."
        )
    if changed_from_outside(run):
        sentences.append("It does not cover the changes to the weights that were made between rounds.")
    return " ".join(sentences)
