"""Where a round did not take the clients' replies as they were, for the log, `status` and reports."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from fedwitness.defences.recorded_rules import bounds_of
from fedwitness.defences.weighing import weigh
from fedwitness.evidence.entries import NO_BOUND, Checkpoint, Disclosure, Program, Relay, Revocation
from fedwitness.evidence.programs import change_of
from fedwitness.evidence.run_record import RunRecord
from fedwitness.phrases import listed
from fedwitness.theorem.accounts import Accounts
from fedwitness.theorem.outlook import margins
from fedwitness.theorem.threshold import DEFAULT_ERROR_BOUND, tests_of, threshold
from fedwitness.watermark.coverage import coverage_warning

NAMES_SHOWN = 5
NO_NOISE = (
    "aggregation.noise is off, so no theorem covers the copies that clients train on. A verdict on one will "
    'be "measured": it rests on tests, and a leaker escapes it more easily.'
)
NO_SENSITIVITY = (
    "{} gives no sensitivity, so no theorem covers the copies that clients train on, and a worn leak of one "
    "accuses nobody. Copies released after the run are not affected. aggregation.resembles gives one."
)
WATCHED = (
    "the simulated attackers share their copies, and may have read the others' updates. A worn leak of any "
    "copy that they could pass on in that way accuses nobody. Copies released after the run are not affected."
)

Topic = tuple[str, str]  # a kind of notice, and the client that it is about, if any


def notices_of(run: RunRecord, checkpoint: Checkpoint) -> dict[Topic, str]:
    """Say, by topic, where a round's clips, noise or weights overruled its clients."""
    parts, settings = checkpoint.contributions, run.settings.aggregation
    claims = {part.client: part.examples for part in parts if part.examples}
    weights = {part.client: part.counted for part in parts if part.counted}
    if not weights and settings.weights == "examples":  # formats 1 and 2 do not record them
        weights = weigh(claims, run.start.bounds.liars, settings.sizes)
    weights = dict.fromkeys(claims, 1) | weights
    return dict([*_bounds(run, checkpoint, weights), *_claims(run, claims, weights)])


def run_notices(run: RunRecord) -> list[str]:
    """List a run's notices, with each topic once, as it last came up."""
    latest: dict[Topic, str] = {}
    rounds = Counter[Topic]()
    for checkpoint in run.checkpoints:
        for topic, text in notices_of(run, checkpoint).items():
            rounds[topic] += 1
            earlier = f" (and {rounds[topic] - 1} earlier)" * (rounds[topic] > 1)
            latest[topic] = f"Round {checkpoint.round}{earlier}: {text}"
    return [
        *filter(None, [coverage_warning(run.layout)]),
        *latest.values(),
        *_last_margins([run]),
        *_program_changes(run),
        *_weakened_releases(run),
    ]


def group_notices(runs: Sequence[RunRecord], notices: Sequence[list[str]]) -> list[str]:
    """Join the groups' notices. One that all groups have is given once, and so is that on margins."""
    groups: dict[str, list[str]] = defaultdict(list)
    for at, (run, own) in enumerate(zip(runs, notices, strict=True)):
        on_margins = _last_margins([run])
        for text in (each for each in own if each not in on_margins):
            groups[text].append(str(at))
    return [
        text if len(names) == len(runs) else f"Group {', '.join(names)}. {text}"
        for text, names in groups.items()
    ] + _last_margins(runs)


def _last_margins(runs: Sequence[RunRecord]) -> list[str]:
    finished = ((run, (c for c in reversed(run.checkpoints) if c.finishes_round)) for run in runs)
    rounds = [(run, last) for run, later_first in finished if (last := next(later_first, None))]
    if len(rounds) == 1 == len(runs):
        return [f"Round {rounds[0][1].round}: {text}" for text in margin_notice(*rounds[0]).values()]
    return [f"Each group's last round: {text}" for text in _margin_notice(rounds).values()]


def holders_that_train(run: RunRecord) -> list[str]:
    """Name the clients that hold a marked release, and that a further round could ask to train."""
    holders = {copy.client for copy in run.copies.where(stage="release", marked=True)}
    return sorted(filter(run.may_train, holders - {each.client for each in run.of_kind(Revocation)}))


def release_advice(run: RunRecord, holders: Iterable[str]) -> str:
    """Say what further training does to the releases that these clients hold."""
    effect = (
        "every round takes more off that copy's score in a trace, until a worn leak of it no longer traces"
        if bounds_of(run).covers
        else 'a verdict on that copy is only "measured", and no longer "proved", since the run adds no noise'
    )
    return (
        f"If the holder of a release trains on ({listed(holders, NAMES_SHOWN)}), {effect}. Revoke a holder "
        "that need not train, or release when the run is over."
    )


def _weakened_releases(run: RunRecord) -> Iterator[str]:
    """Name the releases whose holders have replied since, with the one that lost the most."""
    last = run.latest.index
    releases = [copy for copy in run.copies.where(stage="release", marked=True) if copy.index < last]
    if not releases:
        return
    accounts = Accounts(run, since=releases[0].index)
    weakened = {copy: account for copy in releases if (account := accounts.whole(copy)).mu}
    if weakened:
        needed = threshold(tests_of(run), DEFAULT_ERROR_BOUND)
        most = max(math.inf if each.mu >= NO_BOUND else each.needs(needed) for each in weakened.values())
        names = listed(dict.fromkeys(f"{copy.client} (round {copy.round})" for copy in weakened), NAMES_SHOWN)
        effect = (
            f'A "proved" verdict on one takes a score of up to {most:.0f}, and not {needed:.1f}.'
            if most < math.inf
            else 'Not all can be "proved" any longer.'
        )
        yield f"These releases' holders have trained since: {names}. {effect}"


def _program_changes(run: RunRecord) -> Iterator[str]:
    for before, after in pairwise(run.of_kind(Program).where(stage="train")):
        if change := change_of(before, after):
            yield f"Round {after.round}: {change}"


def cut_claim(client: str, claim: int, weight: int) -> str:
    """Say that a client counts for fewer examples than it claimed."""
    return f"{client} claimed {claim:,} examples, and counts for {weight:,}"


def _bounds(run: RunRecord, checkpoint: Checkpoint, weights: dict[str, int]) -> Iterator[tuple[Topic, str]]:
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


def _claims(run: RunRecord, claims: dict[str, int], weights: dict[str, int]) -> Iterator[tuple[Topic, str]]:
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


def margin_notice(run: RunRecord, checkpoint: Checkpoint) -> dict[Topic, str]:
    """A warning if the models that sites hold after that round would not trace, with what to change."""
    return _margin_notice([(run, checkpoint)])


def _margin_notice(rounds: Sequence[tuple[RunRecord, Checkpoint]]) -> dict[Topic, str]:
    found = {client: margin for each in rounds for client, margin in margins(*each).items()}
    if not (short := sorted(client for client, margin in found.items() if margin < 1)):
        return {}
    settings, names = rounds[0][0].settings, listed(short, NAMES_SHOWN)
    if (own := settings.aggregation.own_rule) and not settings.aggregation.resembles:
        return {("margin", ""): NO_SENSITIVITY.format(own)}
    last = (each for run, c in rounds for each in run.of_kind(Disclosure).where(round=c.round))
    if settings.attack and any(NO_BOUND in each.mu.values() for each in last):
        return {("margin", ""): WATCHED}
    text = (
        f"the models that {names} trained in this round may not trace: they would score as little as "
        f"{min(found.values()):.0%} of what it takes. Their updates are large beside the mark and noise "
        "that this model can bear. Raise watermark.budget or aggregation.noise, train fewer steps a round "
        "or at a lower rate, or train more weights. Released copies are not affected."
    )
    if own:
        text += f" Or {own} may lie far from aggregation.resembles, which counts against every client."
    if any(each.passed is None for run, c in rounds for each in run.of_kind(Relay).where(round=c.round)):
        text += " The strategy also makes the model its own way, so all that a client reports counts too."
    return {("margin", ""): text}
