"""Any behaviour in every round, for any model: a client can spoil only its own group's vote.

This is FLCert-D (Cao et al., 2022).
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedwitness.certify import history
from fedwitness.certify.certificate import Certificate, Level
from fedwitness.certify.mathematics.majority import majority
from fedwitness.certify.recorded_attack import too_many_attackers, unknown_code
from fedwitness.certify.subject import Subject
from fedwitness.encoding import listed
from fedwitness.evidence.entries import Drop, Revocation
from fedwitness.evidence.reading import Evidence

PREMISES = [
    "Each client is one party, and attackers had no say in the groups or in which runs were given.",
    "Nothing from an attacker reached another group: no starting weights, data or anchors.",
]
UNCHANGED = "The other clients and the noise stay as they were."

Vote = Callable[[Subject], tuple[np.ndarray, np.ndarray]]  # each input's class, and the attackers tolerated


def assess(subject: Subject) -> Certificate:
    """Certify the majority vote of the runs' models."""
    return assess_vote(subject, "disjoint-groups", "majority vote", "fedwitness predict", vote)


def assess_vote(subject: Subject, kind: str, name: str, command: str, vote: Vote) -> Certificate:
    """Certify the outcome of `vote` among the runs' models."""
    threat = subject.threat
    covers = (
        f"Anything that {history.describe_attackers(threat, named=False)} did or could do, in every round. "
        f"Only the {name} of {subject.answering} is certified, and no single model."
    )
    obstacles = not_disjoint(subject.runs) + too_many_attackers(subject.runs, threat)
    answers = f"Predictions are the {name} of the groups' models, as `{command}` gives them."
    certificate = Certificate(kind, covers, [answers, UNCHANGED, *premises(subject.runs)], obstacles)
    if obstacles:
        return certificate
    predictions, tolerated = vote(subject)
    level = Level("agent", "attackers", tolerated.astype(float), threat.attackers)
    return replace(certificate, predictions=predictions, levels=[level], facts={"groups": len(subject.runs)})


def vote(subject: Subject) -> tuple[np.ndarray, np.ndarray]:
    """Give each input's majority class, and how many models may answer anything without changing it."""
    scores = subject.ballots
    return majority(np.stack([each.argmax(1) for each in scores]), max(each.shape[1] for each in scores))


def premises(runs: list[Evidence]) -> list[str]:
    """What the vote assumes, with whatever in the ledgers bears on it."""
    found = list(PREMISES)
    if any(entry.public_key for run in runs for entry in run.clients.values()):
        dropped = sum(bool(run.of_kind(Drop)) for run in runs)
        found.append(
            "No attacker kept another group's site out of a round, as by flooding the server or the network."
            + f" Replies were dropped in {dropped} of the {len(runs)} groups." * bool(dropped)
        )
    if revoked := [entry.client for run in runs for entry in run.of_kind(Revocation)]:
        found.append(f"A revoked site that came back under a new name counts twice: {listed(revoked)}.")
    furthest = max(run.latest.round for run in runs)
    if behind := [run.folder.name for run in runs if run.latest.round < furthest]:
        found.append(f"A group that is behind the others votes with the last model it has: {listed(behind)}.")
    return found


def not_disjoint(runs: list[Evidence]) -> list[str]:
    """Say why the runs are not known to have disjoint clients."""
    if len(runs) == 1:
        return ["There is one model only. Set clients.groups, or give several runs with different clients."]
    members = [history.members(run) for run in runs]
    names = Counter(name for each in members for name in each)
    keys = Counter(key for each in members for key in set(each.values()) if key)
    shared = sorted({n for each in members for n, key in each.items() if names[n] > 1 or keys[key or ""] > 1})
    obstacles = unknown_code(runs)
    if shared:
        obstacles.append(
            f"Clients took part in more than one run: {', '.join(shared[:5])}{', ...' * (len(shared) > 5)}."
        )
    if any(re.fullmatch(r"node-\d+", name) for name in names):
        obstacles.append("Clients are named by node ids, which differ in every run. Give the strategy names.")
    for run in runs:
        if any(checkpoint.rule == "external" for checkpoint in run.checkpoints):
            obstacles.append(f"The weights of {run.folder} were changed outside a round, from any source.")
    for start in {run.checkpoints[0].digest for run in runs}:
        # An update of zero leaves a run at its own start, which must not void the others' certificate.
        for run in (each for each in runs if each.checkpoints[0].digest != start):
            trained = [c for c in run.checkpoints.where(digest=start) if c.round]
            if trained or any(copy.model for copy in run.copies.where(digest=start)):
                obstacles.append(f"Another of the runs started from a model that {run.folder} trained.")
    return obstacles
