"""Where a round did not take the clients' replies as they were, for the log, `status` and reports."""

from collections import Counter
from collections.abc import Iterator

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.defences.weighing import weigh
from fedwitness.evidence.entries import Checkpoint, Relay
from fedwitness.evidence.reading import Evidence
from fedwitness.phrases import listed
from fedwitness.theorem.outlook import margins
from fedwitness.watermark.coverage import coverage_warning

NAMES_SHOWN = 5
NO_NOISE = (
    "aggregation.noise is off, so no theorem covers the copies that clients train on. A verdict on one will "
    'be "measured": it rests on tests, and a leaker escapes it more easily.'
)

Topic = tuple[str, str]  # a kind of notice, and the client that it is about, if any


def notices_of(run: Evidence, checkpoint: Checkpoint) -> dict[Topic, str]:
    """Say, by topic, where a round's clips, noise or weights overruled its clients."""
    parts, settings = checkpoint.contributions, run.settings.aggregation
    claims = {part.client: part.examples for part in parts if part.examples}
    weights = {part.client: part.counted for part in parts if part.counted}
    if not weights and settings.weights == "examples":  # formats 1 and 2 do not record them
        weights = weigh(claims, run.start.bounds.liars, settings.sizes)
    weights = dict.fromkeys(claims, 1) | weights
    return dict([*_bounds(run, checkpoint, weights), *_claims(run, claims, weights)])


def run_notices(run: Evidence) -> list[str]:
    """List a run's notices, with each topic once, as it last came up."""
    latest: dict[Topic, str] = {}
    rounds = Counter[Topic]()
    for checkpoint in run.checkpoints:
        for topic, text in notices_of(run, checkpoint).items():
            rounds[topic] += 1
            earlier = f" (and {rounds[topic] - 1} earlier)" * (rounds[topic] > 1)
            latest[topic] = f"Round {checkpoint.round}{earlier}: {text}"
    if last := next((each for each in reversed(run.checkpoints) if each.finishes_round), None):
        latest |= {topic: f"Round {last.round}: {text}" for topic, text in margin_notice(run, last).items()}
    return [*filter(None, [coverage_warning(run.layout)]), *latest.values()]


def cut_claim(client: str, claim: int, weight: int) -> str:
    """Say that a client counts for fewer examples than it claimed."""
    return f"{client} claimed {claim:,} examples, and counts for {weight:,}"


def _bounds(run: Evidence, checkpoint: Checkpoint, weights: dict[str, int]) -> Iterator[tuple[Topic, str]]:
    parts, bound = checkpoint.contributions, run.update_clip(checkpoint)
    clipped = [part.client for part in parts if bound is not None and (part.norm or 0) > (part.clip or bound)]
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
    if bounds_of(run).noise_follows and not checkpoint.covered and noise > (checkpoint.typical_norm or 0):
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
                else ": a claim may not dwarf the others, and raises a weight only slowly. If it is true, "
                "declare it in aggregation.sizes."
            )
            yield ("claim", client), cut_claim(client, claim, weights[client]) + why
        elif settings.sizes and client not in settings.sizes:
            yield ("undeclared", client), f"{client} is not in aggregation.sizes, so it counts for its claim."


def margin_notice(run: Evidence, checkpoint: Checkpoint) -> dict[Topic, str]:
    """A warning if the models that sites hold after that round would not trace, with what to change."""
    found = margins(run, checkpoint)
    if not (short := sorted(client for client, margin in found.items() if margin < 1)):
        return {}
    names = listed(short, NAMES_SHOWN)
    text = (
        f"the models that {names} trained in this round may not trace: they would score as little as "
        f"{min(found.values()):.0%} of what it takes. Their updates are large beside the mark and noise "
        "that this model can bear. Raise watermark.budget or aggregation.noise, train fewer steps a round "
        "or at a lower rate, or train more weights. Released copies are not affected."
    )
    if any(each.passed is None for each in run.of_kind(Relay).where(round=checkpoint.round)):
        text += " The strategy also makes the model its own way, so all that a client reports counts too."
    return {("margin", ""): text}
