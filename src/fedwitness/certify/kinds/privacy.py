"""Any behaviour in every round, for any model: what hides a client also limits what it can change."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fedwitness.certify.certificate import Certificate, Level
from fedwitness.certify.history import describe_attackers
from fedwitness.certify.mathematics.group_privacy import limit_from_epsilon, limit_from_gaussian
from fedwitness.certify.mathematics.votes import ABSTAIN, lower_bound
from fedwitness.certify.recorded_attack import too_many_attackers
from fedwitness.certify.subject import Subject
from fedwitness.evidence.entries import Spend
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.spending import changed_from_outside

ASSUMPTIONS = [
    "The runs have the same clients and data, and none was picked or left out by its result.",
    "The other clients go on training as they did.",
]
MAX_RUNS = 10_000  # where the search for enough runs ends: far more than anyone would train
STEPS_PER_ATTACKER = 2  # privacy counts clients that leave or join: an honest one leaves, an attacker joins


def assess(subject: Subject) -> Certificate | None:
    """Certify predictions by the runs' differential privacy. None if no run is private."""
    runs, threat = subject.runs, subject.threat
    if not any(run.settings.privacy for run in runs):
        return None
    covers = (
        f"Anything that {describe_attackers(threat, named=False)} did or could do, in every round. Only the "
        f"likeliest answer of {subject.answering} over repeated trainings is certified, and no single model."
    )
    obstacles = _not_repeats(runs) + too_many_attackers(runs, threat)
    if len({copy.entry.client for copy in subject.copies.values()}) > 1:
        obstacles.append("The copies are different clients', so they do not repeat one another.")
    certificate = Certificate("privacy", covers, ASSUMPTIONS, obstacles, subject.sampling.alpha)
    if obstacles:
        return certificate
    longest = max(runs, key=lambda run: len(run.of_kind(Spend)))
    facts: dict[str, Any] = {"runs": len(runs), "epsilon": longest.of_kind(Spend)[-1].epsilon}
    if len(runs) == 1:
        return replace(certificate, obstacles=[f"There is one run only. {_runs_needed(subject, longest)}"])

    subject.progress(f"Counting the votes of {len(runs)} models on {len(subject.inputs)} inputs.")
    classes = longest.start.classes
    choices = np.stack([subject.scores(run)[:, :classes].argmax(1) for run in runs])
    votes = np.stack([np.bincount(each, minlength=classes) for each in choices.T])
    tolerated = _tolerated(subject, longest, votes.max(1), np.array(len(runs)))
    facts["too_weak"] = not (tolerated >= threat.attackers).any()
    if facts["too_weak"]:
        covers += f" It is too weak here to certify any example. {_runs_needed(subject, longest)}"
    return replace(
        certificate,
        covers=covers,
        predictions=np.where(np.isnan(tolerated), ABSTAIN, votes.argmax(1)),
        levels=[Level("agent", "attackers", tolerated, threat.attackers)],
        facts=facts,
    )


def _tolerated(subject: Subject, run: Evidence, agreeing: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """The most attackers, or NaN where not even the likeliest class is known."""
    # The class is picked from the same votes that bound it, so alpha is shared among the classes.
    top = lower_bound(agreeing, runs, subject.sampling.alpha / run.start.classes, subject.sampling.bound)
    spends = run.of_kind(Spend)
    last = spends[-1]
    limit = np.maximum(
        limit_from_epsilon(top, 1 - top, last.epsilon, last.delta),
        limit_from_gaussian(top, 1 - top, math.sqrt(len(spends)) / last.noise_multiplier),
    )
    return np.where(top > 0.5, (np.ceil(limit) - 1) // STEPS_PER_ATTACKER, np.nan)


def _runs_needed(subject: Subject, run: Evidence) -> str:
    counts = np.arange(1, MAX_RUNS + 1)
    enough = counts[_tolerated(subject, run, counts, counts) >= subject.threat.attackers]
    if not len(enough):
        return f"At this epsilon, not even {MAX_RUNS:,} unanimous runs would do."
    return f"At this epsilon, it takes at least {enough[0]} runs of the same settings, all agreeing."


def _not_repeats(runs: list[Evidence]) -> list[str]:
    first, obstacles = _training(runs[0]), []
    for run in runs[1:]:
        if differing := [key for key, value in _training(run).items() if value != first[key]]:
            return [f"{run.folder} does not repeat {runs[0].folder}: they differ in {', '.join(differing)}."]
    if len({run.start.public_key for run in runs}) < len(runs):
        obstacles.append("One run is given twice, or with a copy of itself.")
    if any(map(changed_from_outside, runs)):
        obstacles.append("The caller changed the weights outside a round.")
    return obstacles


def _training(run: Evidence) -> dict[str, Any]:
    settings = run.settings.model_dump(exclude={"device": True, "simulation": True, "model": {"folder"}})
    # A deployment draws each run's starting weights afresh, which is part of the training's randomness.
    model = run.settings.model
    drawn = not run.simulated and not model.weights and (model.name or model.factory)
    return settings | {
        "their data": run.training_digest,
        "their starting weights": None if drawn else run.checkpoints[0].digest,
        "the rounds finished": run.latest.round,
    }
