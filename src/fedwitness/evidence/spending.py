"""What a run's ledger says of its privacy, in words."""

import math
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
    statements = filter(None, (_of_the_server(run), _of_the_sites(run)))
    return " ".join(statements) or "Privacy: no guarantee. The run has no [privacy] table."


def _of_the_sites(run: RunRecord) -> str | None:
    loosest = dict[str, float]()  # infinite for a site that ever trained without a budget
    for part in (part for checkpoint in run.checkpoints for part in checkpoint.contributions):
        loosest[part.client] = max(loosest.get(part.client, 0), part.epsilon or math.inf)
    if not (epsilons := [each for each in loosest.values() if each < math.inf]):
        return None
    return (
        f"Privacy: {len(epsilons)} of {len(loosest)} sites say that they protect each example with a budget "
        f"of their own, of epsilon {rounded_up(max(epsilons))} at most."
    )


def _of_the_server(run: RunRecord) -> str | None:
    if run.settings.privacy is None:
        return None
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
