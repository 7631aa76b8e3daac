"""CRFL's certificate as published, which is never marked as proved."""

from dataclasses import replace

import numpy as np

from fedwitness.certify import history
from fedwitness.certify.certificate import POISON_RATIOS, Certificate, Level
from fedwitness.certify.mathematics import crfl_radius
from fedwitness.certify.recorded_attack import beyond_one_poisoned_round, trigger_norm
from fedwitness.certify.subject import Subject
from fedwitness.defences.recorded_rules import (
    bounds_of,
)
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import norm

ASSUMPTIONS = [
    "The loss is convex and smooth, and the learning rate is at most one over its smoothness.",
    "The gradient is Lipschitz in the data, with the paper's constant for softmax regression.",
    "Attackers poison one round and otherwise follow the protocol. The clean run scales their updates too.",
]
GAPS = [
    "The theorem is about all the training noise, but the votes resample only the last.",
    "The paper's Lipschitz constant holds only for inputs of norm at most 1, and ignores changed labels.",
]


def assess(subject: Subject) -> Certificate | None:
    """Give CRFL's published figures for one run. None for several runs."""
    if len(subject.runs) > 1:
        return None
    run, threat = subject.runs[0], subject.threat
    attacked, changes = history.open_to_attack(run, threat), history.since(run, threat.round)
    obstacles = [
        *history.not_convex_sgd(run, subject.head),
        *history.not_plain_averaging(run, changes),
        # The theorem ignores labels, which GAPS already says.
        *beyond_one_poisoned_round(run, threat.model_copy(update={"label_flips": True}), trigger_norm(run)),
    ]
    if any(c.model_clip is None or not c.noise for c in changes[:-1]) or run.latest.noise:
        obstacles.append("CRFL clips the model in every round, and adds noise in every round but the last.")
    if bounds_of(run).follows_updates:
        obstacles.append("CRFL's clips and noise are fixed numbers, and this run's follow the updates.")
    covers = history.describe_poisoning(threat, "the inputs", label_flips=False)
    certificate = Certificate("crfl", covers, ASSUMPTIONS, obstacles + GAPS, subject.sampling.alpha)
    if not history.is_itemised(attacked):
        return certificate

    divergences = _divergences(subject)
    divergence, shares = divergences[threat.attackers - 1], subject.shares
    budgets = crfl_radius.divergence_budget(shares.top, shares.rival)
    radii = crfl_radius.radius(budgets, divergence)
    ratios = np.union1d(POISON_RATIOS, [threat.poison_ratio])
    finite = np.minimum(divergences, 1e100) * threat.radius**2
    levels = [
        Level("feature", "trigger norm", np.where(budgets > 0, radii, np.nan), threat.radius),
        Level.within(
            "sample",
            "poison ratio",
            threat.poison_ratio,
            ratios,
            finite[threat.attackers - 1] * (ratios / threat.poison_ratio) ** 2,
            budgets,
        ),
        Level.within(
            "agent", "attackers", threat.attackers, np.arange(len(finite) + 1), np.r_[0, finite], budgets
        ),
    ]
    return replace(certificate, predictions=shares.predictions, levels=levels, facts=dict(subject.smoothing))


def _divergences(subject: Subject) -> np.ndarray:
    """For 1, 2, ... attackers with triggers of norm 1, in whichever round open to them is worst."""
    run, threat = subject.runs[0], subject.threat
    training, clients = run.settings.training, max(len(run.clients), threat.attackers)
    worst, later_contraction = np.zeros(clients), 1.0
    rounds = [c for c in history.since(run, threat.round) if c.finishes_round]
    for checkpoint in reversed(rounds):
        sigma = subject.sigma if checkpoint is rounds[-1] else checkpoint.noise
        if threat.round in (None, checkpoint.round):
            effects = history.worst_first(
                checkpoint, threat, clients, lambda c: (c.weight or 0) * history.local_steps(training, c)
            )
            effects *= threat.scale * training.lr * threat.poison_ratio
            rho = checkpoint.model_clip or _model_norm(run, checkpoint)
            bound = crfl_radius.divergences(
                effects, crfl_radius.data_lipschitz(rho), sigma, later_contraction
            )
            worst = np.maximum(worst, bound)
        later_contraction *= crfl_radius.contraction(checkpoint.model_clip, sigma)
    return worst


def _model_norm(run: Evidence, checkpoint: Checkpoint) -> float:
    try:
        return norm(map(run.weights(checkpoint.model).__getitem__, run.start.trainable))
    except InputError:  # it was pruned, and the ledger has its norm before the noise
        if checkpoint.model_norm is None:
            raise
        return checkpoint.model_norm
