"""What the ledger says of a run's rounds, in the terms that several certificates need."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.request import Threat
from fedwitness.defences.recorded_rules import may_thaw
from fedwitness.evidence.entries import Checkpoint, Contribution
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.task import TrainingSettings

NOT_CONVEX = (
    'The model is not convex: training moves more than one last Linear layer. Use model.name = "softmax" '
    "or model.freeze_backbone."
)
SUMMED = (
    "Under secure sums the server neither sees nor clips a single update, so nothing bounds what an attacker "
    "sent. Only a vote of clients.groups can be certified."
)
SAME_MODEL = "The architecture that was given is the one that was trained."
STRENGTH_ROUNDING = 1e-4  # a code's strength is a float32 sum, which differs this little between devices


def since(run: Evidence, round: int | None) -> list[Checkpoint]:
    """Every change of the model from that round on, edits between rounds included."""
    return [c for c in run.checkpoints if c.round >= (round or 1) or (c.rule == "external" and not round)]


def open_to_attack(run: Evidence, threat: Threat) -> list[Checkpoint]:
    """List the rounds in which the threat may strike."""
    return [c for c in run.checkpoints if c.finishes_round and threat.round in (None, c.round)]


def members(run: Evidence) -> dict[str, str | None]:
    """The clients who could have shaped the model, with their keys. A release alone does not count."""
    released = {copy.client for copy in run.copies.where(stage="release")}
    onlookers = {name for name in released if not run.copies.where(client=name, stage="train")}
    return {name: entry.public_key for name, entry in run.clients.items() if name not in onlookers}


def is_itemised(rounds: Sequence[Checkpoint]) -> bool:
    """Whether the ledger has each client's share, norm and count. Some rules and private runs lack them."""
    parts = [part for checkpoint in rounds for part in checkpoint.contributions]
    return bool(parts) and all(None not in (part.weight, part.norm, part.examples) for part in parts)


def local_steps(training: TrainingSettings, part: Contribution) -> int:
    """Count the steps that a client took in one round."""
    return training.steps or training.epochs * math.ceil((part.examples or 1) / training.batch_size)


def longest_update(rounds: Sequence[Checkpoint]) -> float:
    """Give the largest norm of an update in these rounds."""
    return max((part.norm or 0.0 for c in rounds for part in c.contributions), default=0.0)


def worst_first(
    checkpoint: Checkpoint, threat: Threat, clients: int, effect: Callable[[Contribution], float]
) -> np.ndarray:
    """The `effect` of each of `clients` attackers: the suspects, then the others, each largest first."""
    effects = {part.client: effect(part) for part in checkpoint.contributions}
    named = [effects.pop(name, 0.0) for name in threat.suspects]
    ordered = sorted(named, reverse=True) + sorted(effects.values(), reverse=True)
    return np.pad(ordered, (0, max(0, clients - len(ordered))))[:clients]


def not_plain_averaging(run: Evidence, changes: Sequence[Checkpoint]) -> list[str]:
    """Say why these changes of the model are not known to be plain averaging."""
    obstacles = []
    for rule in sorted({checkpoint.rule for checkpoint in changes} - {"fedavg"}):
        obstacles.append(
            "The caller changed the weights outside a round."
            if rule == "external"
            else SUMMED
            if rule.startswith("secure-")
            else f'The rule "{rule}" is not a mean with fixed weights, which the proof needs.'
        )
    if run.settings.watermark.enabled and run.settings.watermark.common_mark:
        obstacles.append("watermark.common_mark moves the model after each round, by an amount not bounded.")
    return obstacles


def not_convex_sgd(run: Evidence, head: LinearHead | None) -> list[str]:
    """Why local training is not known to be plain SGD on a fixed convex loss."""
    if head is None:
        return [NOT_CONVEX]
    start, training, obstacles = run.start, run.settings.training, []
    first, last = run.weights(0), run.weights(run.latest.model)
    moved = any(not first[name].equal(last[name]) for name in start.tensors if name not in start.trainable)
    moved |= may_thaw(run) and len(start.tensors) > len(start.trainable)
    if moved or not head.is_steady_in_training(start.input_shape):
        obstacles.append("The head's inputs change in training. Set model.freeze_backbone.")
    # Simulated clients and provisioned sites are told the ledger's settings. Others train as they please.
    trainers = {part.client for checkpoint in run.checkpoints for part in checkpoint.contributions}
    if not (run.simulated or all(run.clients[name].public_key for name in trainers)):
        obstacles.append("The clients ran their own code, so the ledger does not say how they trained.")
    elif training.optimizer != "sgd" or training.momentum:
        obstacles.append('Local training must be plain SGD: training.optimizer = "sgd" and momentum = 0.')
    if any(part.epsilon for checkpoint in run.checkpoints for part in checkpoint.contributions):
        obstacles.append("A site trained under its own privacy budget, with secret batches and noise.")
    if not marks_are_fixed(run, head):
        obstacles.append("The marks depend on the weights, so they differ between the twin runs.")
    elif run.settings.watermark.enabled and not run.settings.aggregation.rebase:
        obstacles.append("The marks settle in the model. Set aggregation.rebase = true.")
    return obstacles


def marks_are_fixed(run: Evidence, head: LinearHead | None) -> bool:
    """Whether a copy differs from its model by the same mark, whatever training did to the weights."""
    layout = run.layout
    if not run.settings.watermark.enabled or layout is None:
        return True
    if head is None or layout.head != head.name or not layout.only_head_is_marked:
        return False
    strengths = [amplitude for each in run.amplitudes.values() for amplitude in each.values()]
    return bool(np.allclose(strengths, strengths[:1], STRENGTH_ROUNDING, 0))


def describe_poisoning(threat: Threat, trigger_in: str, label_flips: bool) -> str:
    """Describe a threat of one poisoned round, in words."""
    when = f"round {threat.round}" if threat.round else "any one round"
    labels = "any labels" if label_flips else "labels kept"
    scaling = f"scaled by 1 to {threat.scale:g}" if threat.scale > 1 else "not scaled"
    return (
        f"A backdoor by {describe_attackers(threat)} in {when}: up to {threat.poison_ratio * 100:g}% of each "
        f"batch poisoned, by a trigger of norm up to {threat.radius:g} in {trigger_in}, with {labels}, and "
        f"the update {scaling}. All else follows the protocol."
    )


def describe_attackers(threat: Threat, named: bool = True) -> str:
    """Describe a threat's attackers, in words. Its suspects are listed if `named`."""
    suspects = threat.suspects if named else ()
    count = threat.attackers - len(suspects)
    others = f"any {count} {'other ' * bool(suspects)}client{'s' * (count > 1)}"
    return " and ".join(filter(None, [", ".join(suspects), others * bool(count)]))
