"""Every attack by name. An attack is an edit of the copies, followed by some epochs of training."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fedwitness.errors import InputError
from fedwitness.research.attacks.removal import combining, degrading, editing, projecting, retraining
from fedwitness.research.attacks.removal.leaker import Leaker, Outline
from fedwitness.research.attacks.removal.overwriting import overwrite
from fedwitness.tensors import State

RETRAINING_EPOCHS = 5  # a chosen default, of modest effort; --epochs changes it

# What an attack needs besides the copies: nothing, the model's code, also data, or also its labels.
Need = Literal["weights", "model", "inputs", "labels"]


@dataclass(frozen=True)
class Dial:
    meaning: str
    default: float
    least: float
    most: float


@dataclass(frozen=True)
class Attack:
    summary: str
    edit: Callable[..., State] | None = None
    strength: Dial | None = None
    epochs: int = 0
    train: Callable[[Leaker, State], State] = retraining.fine_tune
    copies: int | Literal["several"] = 1
    edit_needs: Need = "weights"

    def need(self, epochs: int | None = None) -> Need:
        """What it needs with so many epochs of training, or with its default."""
        return "labels" if (self.epochs if epochs is None else epochs) else self.edit_needs


def _share(meaning: str, default: float) -> Dial:
    return Dial(meaning, default, 0, 1)


ATTACKS = {
    "fine-tune": Attack("train on the leaker's data", epochs=RETRAINING_EPOCHS),
    "knockoff": Attack(
        "retrain the copy on its own labels", epochs=RETRAINING_EPOCHS, train=retraining.knockoff
    ),
    "distil": Attack("teach a fresh network the copy's scores", epochs=30, train=retraining.distil),
    "reinitialise": Attack(
        "draw the last layers afresh",
        retraining.reinitialise,
        Dial("layers", 1, 1, 1000),
        RETRAINING_EPOCHS,
        edit_needs="model",
    ),
    "prune": Attack(
        "zero the model's smallest weights",
        degrading.prune,
        _share("share of weights", 0.5),
        train=retraining.fine_tune_sparse,
    ),
    "prune-layers": Attack(
        "zero each layer's smallest weights",
        degrading.prune_layers,
        _share("share of weights", 0.5),
        train=retraining.fine_tune_sparse,
    ),
    "noise": Attack(
        "noise in proportion to each weight", degrading.relative_noise, Dial("level", 0.1, 0, 10)
    ),
    "additive-noise": Attack(
        "noise in proportion to each layer's spread", degrading.additive_noise, Dial("level", 0.3, 0, 10)
    ),
    "quantise": Attack("round the weights", degrading.quantise, Dial("bits", 8, 2, 16)),
    "low-rank": Attack(
        "truncate each layer's SVD", degrading.low_rank, _share("share of the rank kept", 0.25)
    ),
    "project": Attack(
        "keep each layer's action on the leaker's data",
        projecting.project,
        _share("share of energy kept", 0.99),
        edit_needs="inputs",
    ),
    "permute": Attack("reorder the units of every layer", editing.permute, edit_needs="model"),
    "rescale": Attack(
        "rescale the units of every layer",
        editing.rescale,
        Dial("largest factor", 4, 1, 1000),
        edit_needs="model",
    ),
    "add-units": Attack(
        "add random units that cancel", editing.add_units, _share("share of units", 0.25), edit_needs="model"
    ),
    "split-units": Attack(
        "split units into twins", editing.split_units, _share("share of units", 0.25), edit_needs="model"
    ),
    "remove-units": Attack(
        "delete the least used units",
        editing.remove_units,
        _share("share of units", 0.1),
        edit_needs="inputs",
    ),
    "disguise": Attack("split, add, rescale and permute", editing.disguise, edit_needs="model"),
    "overwrite": Attack(
        "add the leaker's own mark",
        overwrite,
        Dial("times the default budget", 1, 0.01, 100),
        edit_needs="model",
    ),
    "mean": Attack("average the copies", combining.mean, copies="several"),
    "median": Attack("take each weight's median", combining.median, copies="several"),
    "mix-weights": Attack("take each weight from a random copy", combining.mix_weights, copies="several"),
    "mix-layers": Attack("take each layer from the next copy", combining.mix_layers, copies="several"),
    "difference": Attack(
        "move the last copy away from the others",
        combining.difference,
        Dial("multiple of the difference", 1, -100, 100),
        copies="several",
    ),
    "subtract-start": Attack(
        "of START FIRST LAST: LAST - (FIRST - START)", combining.subtract_start, copies=3
    ),
}


def find_attack(name: str) -> Attack:
    if name not in ATTACKS:
        close = difflib.get_close_matches(name, ATTACKS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(ATTACKS)}."
        raise InputError(f"No attack is named {name!r:.60}. {hint}")
    return ATTACKS[name]


def apply_attack(
    name: str,
    leaker: Leaker | Outline,
    copies: Sequence[State],
    *,
    strength: float | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    optimizer: str | None = None,
) -> State:
    """The attacked model. Options left out take the attack's defaults, or the leaker's training settings."""
    attack = find_attack(name)
    _check_copies(name, attack, copies)
    arguments = _strength(name, attack, strength)
    state = copies[0]
    if attack.edit:
        given = leaker.outline if attack.edit_needs == "weights" and isinstance(leaker, Leaker) else leaker
        state = attack.edit(given, state if attack.copies == 1 else copies, *arguments)
    if epochs := attack.epochs if epochs is None else epochs:
        assert isinstance(leaker, Leaker)
        usual = leaker.training
        changes = {"epochs": epochs, "steps": None, "proximal_mu": 0.0}
        training = usual.model_copy(
            update=changes | {"lr": lr or usual.lr, "optimizer": optimizer or usual.optimizer}
        )
        return attack.train(replace(leaker, training=training), state)
    if lr or optimizer or not attack.edit:
        raise InputError(f"To train, {name} needs at least one epoch.")
    return state


def _check_copies(name: str, attack: Attack, copies: Sequence[State]) -> None:
    if len(copies) < 2 if attack.copies == "several" else len(copies) != attack.copies:
        wanted = {1: "one copy", "several": "at least two copies"}.get(
            attack.copies, f"{attack.copies} files"
        )
        raise InputError(f"{name} takes {wanted}, not {len(copies)}.")
    if any(copy[key].shape != tensor.shape for copy in copies for key, tensor in copies[0].items()):
        raise InputError("The copies have layers of different widths, so they cannot be combined.")


def _strength(name: str, attack: Attack, given: float | None) -> list[float]:
    strength = attack.strength
    if given is None:
        return [strength.default] if strength else []
    if strength is None:
        raise InputError(f"{name} has no strength to set.")
    if not strength.least <= given <= strength.most:
        raise InputError(
            f"The strength of {name} ({strength.meaning}) runs from {strength.least} to {strength.most}."
        )
    if strength.meaning in ("bits", "layers") and given % 1:
        raise InputError(f"The strength of {name} is a whole number of {strength.meaning}.")
    return [given]
