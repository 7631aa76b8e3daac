"""Any behaviour in every round, for any model: a client can spoil only its own group's vote."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from fedwitness.certificates.certificate import Certificate, Level
from fedwitness.certificates.history import describe_attackers
from fedwitness.certificates.recorded_attack import too_many_attackers
from fedwitness.certificates.subject import Subject
from fedwitness.certify.majority import majority
from fedwitness.evidence.reading import Evidence

ASSUMPTIONS = [
    "Predictions are the majority vote of the groups' models, as `fedwitness predict` gives them.",
    "Each client is one party, and attackers had no say in the groups or in which runs were given.",
    "Nothing from an attacker reached another group: no starting weights, data or anchors.",
]


def assess(subject: Subject) -> Certificate:
    threat = subject.threat
    covers = f"Anything that {describe_attackers(threat, named=False)} did or could do, in every round."
    obstacles = not_disjoint(subject.runs) + too_many_attackers(subject.runs[0], threat)
    certificate = Certificate("disjoint-groups", covers, ASSUMPTIONS, obstacles)
    if obstacles:
        return certificate
    predictions, tolerated = vote(subject)
    level = Level("agent", "attackers", tolerated.astype(float), threat.attackers)
    return replace(certificate, predictions=predictions, levels=[level], facts={"groups": len(subject.runs)})


def vote(subject: Subject) -> tuple[np.ndarray, np.ndarray]:
    subject.progress(f"Counting the votes of {len(subject.runs)} models on {len(subject.inputs)} inputs.")
    scores = [subject.scores(run) for run in subject.runs]
    return majority(np.stack([each.argmax(1) for each in scores]), max(each.shape[1] for each in scores))


def not_disjoint(runs: list[Evidence]) -> list[str]:
    if len(runs) == 1:
        return ["There is one model only. Set clients.groups, or give several runs with different clients."]
    members = [_members(run) for run in runs]
    names = Counter(name for each in members for name in each)
    keys = Counter(key for each in members for key in set(each.values()) if key)
    shared = sorted({n for each in members for n, key in each.items() if names[n] > 1 or keys[key or ""] > 1})
    obstacles = []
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
        for run in runs:
            trained = [c for c in run.checkpoints.where(digest=start) if c.round]
            if trained or any(copy.model for copy in run.copies.where(digest=start)):
                obstacles.append(f"Another of the runs started from a model that {run.folder} trained.")
    return obstacles


def _members(run: Evidence) -> dict[str, str | None]:
    """Those who could have shaped the model, with their keys: not whoever was only given a release."""
    released = {copy.client for copy in run.copies.where(stage="release")}
    onlookers = {name for name in released if not run.copies.where(client=name, stage="train")}
    return {name: entry.public_key for name, entry in run.clients.items() if name not in onlookers}
