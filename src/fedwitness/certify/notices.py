"""Where a round did not take the clients' replies as they were, for the log, `status` and reports."""

from collections import Counter
from collections.abc import Iterator

from fedwitness.certify.recorded_rules import (
    bounds_of,
    client_weights,
    removes_own_marks,
)
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.reading import Evidence
from fedwitness.watermark.coverage import coverage_warning

# The range of `own_mark` that raises no warning. Honest training adds a few hundredths of a mark at most, and
# cannot undo more than the whole mark.
HONEST_OWN_MARK = (-1.0, 0.1)

Topic = tuple[str, str]  # a kind of notice, and the client that it is about, if any


def notices_of(run: Evidence, checkpoint: Checkpoint) -> dict[Topic, str]:
    claims = {part.client: part.examples for part in checkpoint.contributions if part.examples}
    weights = client_weights(run, claims)
    return dict(
        [*_bounds(run, checkpoint, weights), *_claims(run, claims, weights), *_own_marks(run, checkpoint)]
    )


def run_notices(run: Evidence) -> list[str]:
    """Each topic once, as it last came up."""
    latest: dict[Topic, str] = {}
    rounds = Counter[Topic]()
    for checkpoint in run.checkpoints:
        for topic, text in notices_of(run, checkpoint).items():
            rounds[topic] += 1
            earlier = f" (and {rounds[topic] - 1} earlier)" * (rounds[topic] > 1)
            latest[topic] = f"Round {checkpoint.round}{earlier}: {text}"
    return [*filter(None, [coverage_warning(run.layout)]), *latest.values()]


def cut_claim(client: str, claim: int, weight: int) -> str:
    return f"{client} claimed {claim:,} examples, and counts for {weight:,}"


def _bounds(run: Evidence, checkpoint: Checkpoint, weights: dict[str, int]) -> Iterator[tuple[Topic, str]]:
    parts, bound = checkpoint.contributions, run.update_clip(checkpoint)
    clipped = [part.client for part in parts if bound is not None and (part.norm or 0) > bound]
    weight = sum(weights[client] for client in clipped) / (sum(weights.values()) or 1)
    if 2 * len(clipped) > len(parts) or weight >= 0.5:
        yield (
            ("update clip", ""),
            f"the update clip of {bound:.3g} shrank {len(clipped)} of {len(parts)} updates, with "
            f"{weight:.0%} of the round's weight. If those clients are honest, that slows training: set "
            "aggregation.update_clip above their norms, which the ledger lists.",
        )
    if checkpoint.model_clip and (checkpoint.model_norm or 0) > checkpoint.model_clip:
        yield (
            ("model clip", ""),
            f"the model clip shrank the model from a norm of {checkpoint.model_norm:.4g} to "
            f"{checkpoint.model_clip:.4g}. If that is not meant, raise aggregation.model_clip.",
        )
    noise = checkpoint.noise * run.start.bounds.parameters**0.5
    if bounds_of(run).noise_follows and noise > (checkpoint.typical_norm or 0):
        yield (
            ("noise", ""),
            f"the noise, of norm {noise:.3g}, is larger than the typical update. If training is not done, "
            "lower aggregation.noise.",
        )


def _claims(run: Evidence, claims: dict[str, int], weights: dict[str, int]) -> Iterator[tuple[Topic, str]]:
    settings = run.settings.aggregation
    if settings.weights == "equal":
        return
    for client, claim in claims.items():
        if weights[client] < claim:
            why = (
                ", its size in aggregation.sizes."
                if client in settings.sizes
                else ", so that the largest claims hold no more than half of the round. If the claim is "
                "true, declare it in aggregation.sizes."
            )
            yield ("claim", client), cut_claim(client, claim, weights[client]) + why
        elif settings.sizes and client not in settings.sizes:
            yield ("undeclared", client), f"{client} is not in aggregation.sizes, so it counts for its claim."


def _own_marks(run: Evidence, checkpoint: Checkpoint) -> Iterator[tuple[Topic, str]]:
    for part in checkpoint.contributions:
        if part.own_mark and not HONEST_OWN_MARK[0] <= part.own_mark <= HONEST_OWN_MARK[1]:
            fate = "That was taken out." if removes_own_marks(run) else "This run's proofs need it left in."
            yield (
                ("own mark", part.client),
                f"the update of {part.client} held {part.own_mark:.3g} times the mark of its own copy, more "
                f"than training explains. A leaker can do so to lower its score. {fate}",
            )
