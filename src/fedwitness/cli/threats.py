"""For each threat that `init` offers: settings under which it is certified, and their measured cost."""

import math
from dataclasses import dataclass
from typing import Any

from fedwitness.settings import Settings
from fedwitness.settings.task import MAX_GROUPS

THREATS = ("none", "one-round", "anything")
# Attackers can swing up to two fifths of the vote. More groups would leave each too little data.
GROUPS_AN_ATTACKER = 5
# From `fedwitness bench groups --size full`, in per cent, on MNIST and on Fashion-MNIST with uneven shares.
ONE_MODEL = (97.2, 81.8)
ELECTIONS = {  # by the number of groups: each data set's accuracy, and how much of it is certified
    5: ((97.1, 96.5), (81.7, 77.1)),
    10: ((97.0, 96.0), (81.5, 74.2)),
    20: ((96.8, 95.5), (80.1, 68.5)),
    50: ((96.2, 94.2), (81.6, 58.0)),
}
LINEAR = (85.9, 84.6)  # the same two figures for `one_round`'s settings, with 20 clients on MNIST
RATE_SHARE = 0.55  # of the highest rate that the proof allows: a higher one learns faster and certifies less
STEPS = 10


@dataclass(frozen=True)
class Cover:
    """The settings that a threat needs or is helped by, with what they cover and cost in words."""

    needed: dict[str, Any]  # by the proof
    advised: dict[str, Any]  # where the user has not chosen
    covers: str
    cost: str


def anything(settings: Settings, attackers: int) -> Cover:
    """Choose groups whose vote holds against any behaviour of that many attackers."""
    clients, fewest = settings.clients.count, 2 * attackers + 1
    if clients < fewest:
        raise ValueError(f"to outvote {attackers} needs at least {fewest} clients, and there are {clients}")
    groups = min(clients, GROUPS_AN_ATTACKER * attackers, MAX_GROUPS)
    if groups < fewest:
        raise ValueError(f"to outvote {attackers} needs {fewest} groups, and the limit is {MAX_GROUPS}")
    nearest = min(ELECTIONS, key=lambda measured: abs(math.log(measured / groups)))
    mnist, fashion = (
        f"from {alone}% to {accuracy}%, with {certified}% certified"
        for alone, (accuracy, certified) in zip(ONE_MODEL, ELECTIONS[nearest], strict=True)
    )
    covers = (
        f"Covered: anything that {attackers} of the {clients} clients may do, in every round. {groups} "
        "groups train a model each. Their vote is certified, example by example, and no single model is."
    )
    cost = (
        f"Cost: each model learns from 1/{groups} of the data. With small-cnn and 100 clients, {nearest} "
        f"groups against {nearest // GROUPS_AN_ATTACKER} took the accuracy on MNIST {mnist}, and on "
        f"Fashion-MNIST with uneven shares {fashion}. That is by run-off, after ten rounds. Less data costs "
        "more."
    )
    if groups < GROUPS_AN_ATTACKER * attackers:
        cost += (
            f" So do few clients: {(groups + 2 * attackers) // 2 + 1} of your {groups} models must agree on "
            "an example to be sure of its certificate."
        )
    advised = {"training.epochs": 2, "training.batch_size": 64, "training.lr": 0.05}
    return Cover({"clients.groups": groups}, advised, covers, cost)


def one_round(settings: Settings, attackers: int, input_norm: float, weights: int) -> Cover:
    """Choose settings under which a linear model is certified against one poisoned round.

    `input_norm` bounds every input, with a 1 appended. A linear model on them has so many `weights`.
    """
    from fedwitness.certify.mathematics.coupling_bound import largest_safe_rate
    from fedwitness.watermark.placing import MIN_CODE_WEIGHTS  # brings in torch

    clients = settings.clients.count
    if clients <= attackers:
        raise ValueError(f"there are only {clients} clients")
    if settings.privacy:
        raise ValueError("its proof does not hold under differential privacy")
    if weights < MIN_CODE_WEIGHTS:
        raise ValueError(f"its model would have {weights} weights, and a mark needs {MIN_CODE_WEIGHTS}")
    rate = float(f"{RATE_SHARE * largest_safe_rate(input_norm, 0):.2g}")
    longest_update = STEPS * rate * math.sqrt(2) * input_norm
    needed = {
        "model.name": "softmax",
        "training.steps": STEPS,
        "training.lr": rate,
        "training.momentum": 0.0,
        "aggregation.rule": "fedavg",
        "aggregation.weights": "equal",
        # Fixed bounds, which no attack can move, and a clip that no honest update comes near.
        "aggregation.update_clip": float(f"{4 * longest_update:.2g}"),
        "aggregation.model_clip": "off",
    }
    covers = (
        f"Covered: a backdoor by {attackers} of the {clients} clients in any one round, in up to 5% of each "
        "batch, with a trigger of norm up to 0.1 and no scaling. An attack that goes on is not covered, and "
        "a dropped reply voids the proof."
    )
    cost = (
        "Cost: the model must be linear. With 20 clients against 1, the "
        f"accuracy on MNIST was {LINEAR[0]}%, with {LINEAR[1]}% certified, where small-cnn reaches "
        f"{ONE_MODEL[0]}%. Fewer clients certify less."
    )
    return Cover(needed, {"rounds": 100, "training.batch_size": 100}, covers, cost)
