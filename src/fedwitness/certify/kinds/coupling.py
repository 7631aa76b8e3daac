"""The coupling bound: one poisoned round, for a linear head on the inputs or on a frozen backbone."""

import math
from dataclasses import asdict, replace

import numpy as np
import torch

from fedwitness.certify import history, moving_bounds
from fedwitness.certify.certificate import POISON_RATIOS, Certificate, Level
from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.mathematics import coupling_bound
from fedwitness.certify.recorded_attack import (
    attack_of,
    attackers_of,
    beyond_one_poisoned_round,
    trigger_norm,
)
from fedwitness.certify.subject import Subject
from fedwitness.data import as_inputs
from fedwitness.data.backdoor_triggers import make_trigger
from fedwitness.defences.recorded_rules import (
    bounds_of,
)
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.models.evaluation import BATCH_SIZE
from fedwitness.watermark.layout import weight_name

ASSUMPTIONS = [
    "Apart from the poisoning and the scaling, every client trains as the ledger's settings say, and states "
    "its number of examples truly.",
    "The run without the attack has the same starting model, clients, batch order, marks and noise.",
]
MOVING_CLIP = (
    "The update clip follows the updates, and this attack could make it bind in a later round, which can "
    'move the twin runs apart. Set aggregation.update_clip to a number or "off", or ask about the last '
    "round or a smaller attack."
)
MOVING_NOISE = (
    "An attack on round 1 could change the level of all the noise, and the bound pays for that. A later "
    "--round, or a number for aggregation.noise, certifies more."
)
# The trigger norms that are tried, as shares of the largest. They lie 0.3% apart, so rounding down to one
# loses little.
TRIGGER_SIZES = np.r_[0, np.geomspace(1e-6, 1, 5000)]
FEATURE_ROUNDING = 1 + 1e-3  # a backbone's outputs differ this little between devices


def assess(subject: Subject) -> Certificate | None:
    """Certify one run's linear head against one poisoned round. None for several runs."""
    if len(subject.runs) > 1:
        return None
    run, threat, head = subject.runs[0], subject.threat, subject.head
    on_inputs = head is None or head.sees_inputs(run.start.input_shape)
    covers = history.describe_poisoning(
        threat, "the inputs" if on_inputs else "the backbone's features", threat.label_flips
    )
    covers += " It may replace the attack on record." * bool(attack_of(run))
    covers += f" Only the answers of {subject.answering} are certified."
    certificate = Certificate("coupling", covers, ASSUMPTIONS, _obstacles(subject))
    if head is None or not certificate.proved:
        return certificate

    feature_norm = _feature_norm(subject, head, on_inputs)
    if feature_norm is None:
        reason = "The norm of the head's inputs has no known bound without the run's own training data."
        return replace(certificate, obstacles=[reason])
    training = run.settings.training
    safe_rate = coupling_bound.largest_safe_rate(feature_norm, training.weight_decay + training.proximal_mu)
    trigger = trigger_norm(run) if on_inputs else _recorded_trigger_in_features(subject, head)
    obstacles = beyond_one_poisoned_round(run, threat, trigger)
    if training.lr > safe_rate:
        obstacles.append(
            f"training.lr must be below {safe_rate * 0.99:.3g} for features of norm {feature_norm:.3g}."
        )
    if obstacles:
        return replace(certificate, obstacles=obstacles)
    pixels = on_inputs and len(run.start.input_shape) == 3
    largest = math.sqrt(math.prod(run.start.input_shape)) if pixels else 2 * feature_norm
    attacked = _attacked_round(subject, head, feature_norm)
    return _with_figures(certificate, subject, attacked, _recorded_attack(run, trigger), largest)


def _obstacles(subject: Subject) -> list[str]:
    run, threat = subject.runs[0], subject.threat
    if subject.head is None:
        return [history.NOT_CONVEX]
    changes = history.since(run, threat.round)
    obstacles = history.not_convex_sgd(run, subject.head) + history.not_plain_averaging(run, changes)
    if not obstacles and not history.is_itemised(changes):
        obstacles.append("The ledger does not give each client's share and the norm of its update.")
    for drop in run.of_kind(Drop).where(stage="train"):
        if drop.round >= (threat.round or 1):
            obstacles.append(f"A reply was dropped in round {drop.round}; without the attack it may not be.")
            break
    if any(history.longest_update([c]) >= (run.update_clip(c) or math.inf) for c in changes[1:]):
        obstacles.append(
            "An update was clipped after the attack, which can move the twin runs apart. Set "
            'aggregation.update_clip to a higher number or "off", or ask about a later --round.'
        )
    obstacles = obstacles or moving_bounds.noise_obstacles(run, threat.round)
    return obstacles or moving_bounds.model_clip_obstacles(run, threat.round)


def _feature_norm(subject: Subject, head: LinearHead, on_inputs: bool) -> float | None:
    """A bound for every clean training example: measured if the ledger vouches for the data."""
    start, vouched = subject.runs[0].start, subject.runs[0].training_digest
    try:
        if vouched and subject.dataset.training_digest == vouched:
            return float(head.scores_and_norms(subject.dataset.x_train)[1].max()) * FEATURE_ROUNDING
    except InputError as error:
        subject.progress(f"The training data cannot be measured: {error}")
    if on_inputs and len(start.input_shape) == 3:
        return math.sqrt(math.prod(start.input_shape) + 1)  # our clients scale images to [0, 1]
    return None


def _recorded_trigger_in_features(subject: Subject, head: LinearHead) -> float:
    run, longest = subject.runs[0], 0.0
    if attack := attack_of(run):
        if attack.adapts:
            return math.inf
        whole = make_trigger(attack, run.start.input_shape)
        count = len(attack.attackers)
        for trigger in [whole.part(at, count) for at in range(count)] if attack.kind == "dba" else [whole]:
            for x in map(as_inputs, subject.dataset.x_train.split(BATCH_SIZE)):
                longest = max(
                    longest, float((head.features(trigger(x)) - head.features(x)).norm(dim=1).max())
                )
    return longest * FEATURE_ROUNDING


def _attacked_round(subject: Subject, head: LinearHead, feature_norm: float) -> coupling_bound.AttackedRound:
    """Each bound at its worst over the rounds that are open to attack."""
    run, training = subject.runs[0], subject.runs[0].settings.training
    rounds = history.open_to_attack(run, subject.threat)
    steps = max(history.local_steps(training, part) for c in rounds for part in c.contributions)
    sent = {checkpoint.model - 1 for checkpoint in rounds}
    weights = (run.weights(model)[weight_name(head.name)].double() for model in sent)
    attackers = attackers_of(run)
    others = [part for c in rounds for part in c.contributions if part.client not in attackers]
    marks = [copy.mark_norm for copy in run.copies.where(stage="train") if copy.model in sent]
    return coupling_bound.AttackedRound(
        travel=steps * training.lr,
        feature_norm=feature_norm,
        weight_norm=max(float(torch.linalg.matrix_norm(weight, 2)) for weight in weights) + max(marks),
        update_norm=max((part.norm or 0.0 for part in others), default=0.0),
    )


def _recorded_attack(run: Evidence, trigger: float) -> coupling_bound.RecordedAttack | None:
    if (attack := attack_of(run)) is None:
        return None
    attackers, checkpoint = attackers_of(run), history.since(run, attack.round)[0]
    parts = [part for part in checkpoint.contributions if part.client in attackers]
    return coupling_bound.RecordedAttack(
        coupling_bound.Poisoning(trigger, attack.poison_ratio, attack.scale, attack.relabel),
        share=sum(part.weight or 0.0 for part in parts),
        update_norm=max((part.norm or 0.0 for part in parts), default=0.0),
    )


def _with_figures(
    certificate: Certificate,
    subject: Subject,
    attacked: coupling_bound.AttackedRound,
    recorded: coupling_bound.RecordedAttack | None,
    largest_trigger: float,
) -> Certificate:
    run, threat = subject.runs[0], subject.threat
    counts = np.arange(max(len(run.clients), threat.attackers) + 1)  # of attackers, as the arrays below are
    differing = counts + len(attackers_of(run))
    shares, clips, reclipping = np.zeros((3, len(counts)))
    for checkpoint in history.open_to_attack(run, threat):
        each = history.worst_first(checkpoint, threat, len(counts) - 1, lambda part: part.weight or 0)
        shares = np.maximum(shares, np.r_[0, each.cumsum()])
        clips, reclipping = np.maximum((clips, reclipping), moving_bounds.clips(run, checkpoint, differing))
    noise = moving_bounds.noise_shifts(run, threat.round, differing)
    headroom = moving_bounds.idle_distance(run, threat.round, differing)

    def shift(poisoning: coupling_bound.Poisoning, count: int | np.ndarray = threat.attackers) -> np.ndarray:
        moved = replace(attacked, update_clip=clips[count]).shift(poisoning, shares[count], recorded)
        return np.asarray(moved + reclipping[count] + noise[count])

    asked = coupling_bound.Poisoning(threat.radius, threat.poison_ratio, threat.scale, threat.label_flips)
    by_count, room = shift(asked, counts), float(headroom[threat.attackers])
    if bounds_of(run).update_clip_follows and shift(asked) >= room:
        return replace(certificate, obstacles=[MOVING_CLIP] + [MOVING_NOISE] * bool(noise[threat.attackers]))
    predictions, reach = subject.reach(len(history.since(run, threat.round)))
    budgets = np.minimum(reach, room)
    triggers = np.union1d(TRIGGER_SIZES * largest_trigger, [threat.radius])
    ratios = np.union1d(POISON_RATIOS, [threat.poison_ratio])
    by_trigger, by_ratio = shift(replace(asked, trigger=triggers)), shift(replace(asked, poison_ratio=ratios))
    by_count[by_count >= headroom] = np.inf
    levels = [
        Level.within("feature", "trigger norm", threat.radius, triggers, by_trigger, budgets),
        Level.within("sample", "poison ratio", threat.poison_ratio, ratios, by_ratio, budgets),
        Level.within("agent", "attackers", threat.attackers, counts, by_count, reach),
    ]
    facts = asdict(attacked) | {"update_clip": _finite(clips[threat.attackers]), "headroom": _finite(room)}
    facts |= {"shift": float(shift(asked)), "share": float(shares[threat.attackers])}
    return replace(
        certificate,
        assumptions=certificate.assumptions + [MOVING_NOISE] * bool(noise[threat.attackers]),
        error=moving_bounds.NOISE_ERROR * bool(noise.any()),
        predictions=predictions,
        levels=levels,
        reach=budgets,
        facts=facts | {"attack_is_recorded": recorded is not None},
    )


def _finite(bound: float) -> float | None:
    return float(bound) if bound < math.inf else None
