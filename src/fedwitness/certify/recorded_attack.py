"""The threat, given the attack that a simulation's ledger records."""

import math

from fedwitness.certify.request import Threat
from fedwitness.data.backdoor_triggers import make_trigger
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.settings.attack import AttackSettings


def attack_of(run: Evidence) -> AttackSettings | None:
    """Give the run's simulated attack, if it has begun."""
    attack = run.settings.attack
    return attack if attack and attack.round <= run.latest.round else None


def attacked_rounds(run: Evidence) -> list[int]:
    """List the rounds in which a simulated attacker struck."""
    attack, rounds = attack_of(run), range(1, run.latest.round + 1)
    return [each for each in rounds if attack and any(attack.strikes(at, each) for at in attack.attackers)]


def attackers_of(run: Evidence) -> tuple[str, ...]:
    """Name the run's simulated attackers."""
    attack = attack_of(run)
    return tuple(f"client-{index}" for index in attack.attackers) if attack else ()


def resolve_threat(asked: Threat, runs: list[Evidence]) -> Threat:
    """Check the threat that was asked for, and fill in the rest from the recorded attack."""
    run, given = runs[0], asked.model_dump(include=asked.model_fields_set)
    if asked.round and asked.round > run.latest.round:
        raise InputError(f"--round is {asked.round}, but {run.folder} ends with round {run.latest.round}.")
    for name in asked.suspects:
        if not any(name in each.clients for each in runs):
            raise InputError(f'--suspect names "{name}", but no such client is in the ledger.')
    recorded = {}
    if attack := attack_of(run):
        # "Any one round" is the recorded one here: a second poisoned round is beyond the proofs.
        given["round"] = asked.round or attack.round
        recorded = {
            "attackers": len(attack.attackers),
            "suspects": () if "attackers" in given else attackers_of(run),
            "scale": max(attack.scale, 1.0),
            "poison_ratio": attack.poison_ratio or asked.poison_ratio,
            "radius": trigger_norm(run),
            "label_flips": attack.relabel,
        }
        if attack.adapts:  # its settings bound neither its trigger nor its update
            recorded = {key: recorded[key] for key in ("attackers", "suspects")}
    if asked.suspects:
        given["suspects"] = tuple(dict.fromkeys(asked.suspects))
        given.setdefault("attackers", len(given["suspects"]))
    return asked.model_copy(update=recorded | given)


def trigger_norm(run: Evidence) -> float:
    """The most that the recorded trigger changes an input."""
    attack, shape = attack_of(run), run.start.input_shape
    if attack is None:
        return 0.0
    if attack.adapts:
        return math.inf
    trigger = make_trigger(attack, shape)
    return math.sqrt(len(trigger.places) * shape[0]) if trigger.step is None else attack.trigger_norm


def unknown_code(runs: list[Evidence]) -> list[str]:
    """Give an obstacle for each rule, attack or trigger of a user's own that the ledgers record."""
    names = dict.fromkeys(str(own) for run in runs for own in run.settings.own_functions)
    return [f"{name} ran inside the server, and no proof knows what it did there." for name in names]


def too_many_attackers(runs: list[Evidence], threat: Threat) -> list[str]:
    """Give an obstacle if the ledgers record more attackers than the threat has."""
    count = len({name for run in runs for name in attackers_of(run)})
    return [f"The ledger records {count} attackers, more than the threat's."] * (count > threat.attackers)


def beyond_one_poisoned_round(run: Evidence, threat: Threat, trigger: float) -> list[str]:
    """How the recorded attack, whose trigger has that norm, exceeds the threat."""
    attack = attack_of(run)
    if attack is None:
        return []
    if attack.adapts:
        return ["The ledger records an attack that adapts to the model or the defence, beyond this threat."]
    rounds, unnamed = attacked_rounds(run), set(attackers_of(run)) - set(threat.suspects)
    clients = run.settings.clients
    excesses = {
        "lasts more than one round": len(rounds) > 1,
        "is in another round": threat.round not in (None, *rounds),
        "has other attackers": len(unnamed) > threat.attackers - len(threat.suspects),
        "takes a place in the round's draw": (clients.per_round or math.inf) < len(clients.members),
        "trains with its own settings": bool(attack.lr or attack.epochs),
        "scales its update by more, or shrinks it": not 1 <= attack.scale <= threat.scale,
        "poisons more of each batch": attack.poison_ratio > threat.poison_ratio,
        f"has a trigger of norm {trigger:.3g}": trigger > threat.radius,
        "changes labels": attack.relabel and not threat.label_flips,
    }
    found = [text for text, exceeds in excesses.items() if exceeds]
    return [f"The ledger records an attack beyond this threat: it {', and '.join(found)}."] * bool(found)
