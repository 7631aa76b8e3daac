"""Any behaviour in the last round, for any model: a clipped update can move the mean only so far."""

from dataclasses import replace

import numpy as np

from fedwitness.certificates import history
from fedwitness.certificates.certificate import Certificate, Level
from fedwitness.certificates.recorded_attack import attacked_rounds, too_many_attackers
from fedwitness.certificates.subject import Subject
from fedwitness.certify.clipped import largest_shifts


def assess(subject: Subject) -> Certificate | None:
    if len(subject.runs) > 1:
        return None
    run, threat = subject.runs[0], subject.threat
    last, settings, clip = run.latest, run.settings.aggregation, run.start.bounds.update_clip
    covers = (
        f"Anything that {history.describe_attackers(threat, named=False)} did or could do in the last "
        f"round, round {last.round}."
    )
    assumptions = ["Earlier rounds and the other clients' replies stay as they were, and the round finishes."]
    if subject.head is None:
        assumptions.append("Predictions are the smoothed model's, as `fedwitness predict` gives them.")
    if settings.weights == "examples":
        assumptions.append(
            f"Clients state their own weights, so each attacker is taken to claim {settings.max_examples:,} "
            'examples. aggregation.weights = "equal" or a lower max_examples certifies more.'
        )
    error = 0.0 if subject.head else subject.sampling.alpha
    certificate = Certificate("clipped-update", covers, assumptions, _obstacles(subject), error)
    if clip is None or not certificate.proved:
        return certificate

    claimed = settings.weights == "examples"
    weights = [(part.examples or 1) if claimed else 1 for part in last.contributions]
    limit = settings.max_examples if claimed else 1
    shifts = largest_shifts(weights, limit, history.longest_update([last]), clip)
    predictions, reach = subject.reach(rounds=1)
    level = Level.within("agent", "attackers", threat.attackers, np.arange(len(shifts)), shifts, reach)
    shift = float(shifts[threat.attackers]) if threat.attackers < len(shifts) else None
    facts = {"shift": shift, "update_clip": clip, **({} if subject.head else subject.smoothing)}
    return replace(certificate, predictions=predictions, levels=[level], reach=reach, facts=dict(facts))


def _obstacles(subject: Subject) -> list[str]:
    run = subject.runs[0]
    obstacles = history.not_plain_averaging(run, [run.latest]) + too_many_attackers(run, subject.threat)
    if not obstacles and not history.is_itemised([run.latest]):
        obstacles.append("The ledger does not give each client's weight and the norm of its update.")
    if run.start.bounds.update_clip is None:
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
    if min(attacked_rounds(run), default=run.latest.round) < run.latest.round:
        obstacles.append("The ledger records an attack before the last round.")
    return obstacles
