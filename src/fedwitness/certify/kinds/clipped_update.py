"""Any behaviour in the last round, for any model: a clipped update can move the mean only so far."""

from dataclasses import replace

import numpy as np

from fedwitness.certify import history, moving_bounds
from fedwitness.certify.certificate import Certificate, Level
from fedwitness.certify.mathematics.clipped_shift import Weights, largest_shifts
from fedwitness.certify.recorded_attack import attacked_rounds, too_many_attackers
from fedwitness.certify.subject import Subject
from fedwitness.defences.recorded_rules import bounds_of, may_thaw
from fedwitness.defences.standings import Standings
from fedwitness.evidence.reading import Evidence


def assess(subject: Subject) -> Certificate | None:
    """Certify one run against any behaviour in its last round. None for several runs."""
    if len(subject.runs) > 1:
        return None
    run, threat = subject.runs[0], subject.threat
    last, clip = run.latest, run.update_clip(run.latest)
    smoothed = "" if subject.head else f", smoothed with sigma {subject.sigma:g},"
    covers = (
        f"Anything that {history.describe_attackers(threat, named=False)} did or could do in the last "
        f"round, round {last.round}. Only the answers of {subject.answering}{smoothed} are certified."
    )
    assumptions = [
        "Earlier rounds, the other clients' replies and the noise stay as they were, and the round finishes."
    ]
    if subject.head is None:
        assumptions.append("Predictions are the smoothed model's, as `fedwitness predict` gives them.")
    weights, settings = _weights(run), run.settings.aggregation
    if weights.most:
        assumptions.append(
            f"Clients state their own weights, so each attacker is taken to claim what suits it best, up to "
            f'{weights.most:,} examples. aggregation.weights = "equal", or aggregation.sizes for '
            "every client, certifies more."
        )
    elif settings.weights == "examples":
        assumptions.append("Only clients with a size in aggregation.sizes can take part.")
    error = 0.0 if subject.head else subject.sampling.alpha
    certificate = Certificate("clipped-update", covers, assumptions, _obstacles(subject), error)
    if clip is None or not certificate.proved:
        return certificate

    counts = np.arange(len(last.contributions))  # at least one client is honest
    moved = np.array([weights.moved_share(int(count)) for count in counts])
    # Where clients are drawn, an attacker that stays away lets another in, and so changes two votes.
    votes = counts * (2 if len(last.contributions) < len(history.members(run)) else 1)
    noise = moving_bounds.noise_shifts(run, last.round, votes)
    longest = max(min(part.norm or 0, part.clip or clip) for part in last.contributions)
    shifts = largest_shifts(moved, longest, *moving_bounds.clips(run, last, votes)) + noise
    predictions, reach = subject.reach(rounds=1)
    level = Level.within("agent", "attackers", threat.attackers, counts, shifts, reach)
    bounded = threat.attackers < len(shifts) and shifts[threat.attackers] < np.inf
    shift = float(shifts[threat.attackers]) if bounded else None
    facts = {"shift": shift, "update_clip": clip, **({} if subject.head else subject.smoothing)}
    error += moving_bounds.NOISE_ERROR * bool(noise.any())
    return replace(
        certificate, error=error, predictions=predictions, levels=[level], reach=reach, facts=dict(facts)
    )


def _weights(run: Evidence) -> Weights:
    settings = run.settings.aggregation
    claims = {part.client: part.examples or 1 for part in run.latest.contributions}
    if settings.weights == "equal":
        return Weights(claims=[], sizes=[1] * len(claims))
    sizes, bounds, standings = settings.sizes, bounds_of(run, run.latest), Standings(run).before(run.latest)
    # Attackers cannot change what the rounds before allow each client to claim.
    most = standings.most_weight if bounds.believed else lambda _: settings.max_examples
    claims = {client: min(claim, most(client)) for client, claim in claims.items()}
    return Weights(
        claims=[claim for client, claim in claims.items() if client not in sizes],
        sizes=[size for client, size in sizes.items() if client in claims],
        absent_sizes=[size for client, size in sizes.items() if client not in claims],
        most=max(map(most, history.members(run).keys() - sizes.keys()), default=0),
        liars=bounds.liars,
        believed=bounds.believed,
        earlier=standings.typical_weight,
    )


def _obstacles(subject: Subject) -> list[str]:
    run = subject.runs[0]
    obstacles = history.not_plain_averaging(run, [run.latest]) + too_many_attackers([run], subject.threat)
    if not obstacles and not history.is_itemised([run.latest]):
        obstacles.append("The ledger does not give each client's weight and the norm of its update.")
    if not obstacles:
        obstacles += moving_bounds.noise_obstacles(run, run.latest.round)
        obstacles += moving_bounds.model_clip_obstacles(run, run.latest.round)
    if not bounds_of(run).clips_updates:
        obstacles.append("Updates were not clipped. Set aggregation.update_clip.")
    parameters = dict(subject.first_model.named_parameters(remove_duplicate=False))
    buffers = [
        name
        for name, tensor in subject.first_model.state_dict().items()
        if name not in parameters and tensor.is_floating_point()
    ]
    if buffers and not run.settings.model.freeze_backbone:
        obstacles.append(
            f"Replies also move buffers such as {buffers[0]}, which are not clipped. Use GroupNorm in place "
            "of BatchNorm, or model.freeze_backbone."
        )
    frozen = [name for name, each in parameters.items() if not each.requires_grad]
    if frozen and may_thaw(run):
        obstacles.append(
            f"Replies can also move frozen tensors such as {frozen[0]}. Set model.freeze_backbone."
        )
    if min(attacked_rounds(run), default=run.latest.round) < run.latest.round:
        obstacles.append("The ledger records an attack before the last round.")
    if subject.copies and not history.marks_are_fixed(run, subject.head):
        obstacles.append(
            "The copy's mark depends on the weights, so an attack changes it too, by an amount not bounded. "
            "Leave out --copy to certify the unmarked model."
        )
    return obstacles
