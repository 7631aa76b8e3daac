"""The guarantee of `disjoint-groups`, for a two-round election among the same models."""

import numpy as np

from fedwitness.certify.certificate import Certificate
from fedwitness.certify.kinds.disjoint_groups import assess_vote, not_disjoint
from fedwitness.certify.mathematics.run_off import run_off
from fedwitness.certify.subject import Subject


def assess(subject: Subject) -> Certificate | None:
    """Certify the run-off election among the runs' models. None unless they are disjoint."""
    if not_disjoint(subject.runs):  # `disjoint-groups` says why
        return None
    return assess_vote(subject, "run-off", "run-off election", "fedwitness predict --vote run-off", vote)


def vote(subject: Subject) -> tuple[np.ndarray, np.ndarray]:
    """Hold the run-off election for each input. A score that is missing or not a number ranks last."""
    ballots = subject.ballots
    scores = np.full((len(ballots), len(subject.inputs), max(b.shape[1] for b in ballots)), -np.inf, "f4")
    for row, ballot in zip(scores, ballots, strict=True):
        row[:, : ballot.shape[1]] = np.fmax(ballot.numpy(), -np.inf)
    return run_off(scores)
