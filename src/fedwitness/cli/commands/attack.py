import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwitness.cli.options import ModelFactory, model_from
from fedwitness.errors import InputError
from fedwitness.reports.terminal import say, say_json, say_table

if TYPE_CHECKING:
    from fedwitness.research.attacks.removal.workshop import Workshop
    from fedwitness.tensors import State

CLEANSE, FRAME = "neural-cleanse", "frame"
NEEDS = {"weights": "", "model": "the model", "inputs": "data", "labels": "a classifier's data"}


class Optimizer(StrEnum):
    """The choices of `--optimizer`."""

    sgd = "sgd"
    adam = "adam"


def _show_attacks(wanted: bool) -> None:
    if not wanted:
        return
    from fedwitness.research.attacks.removal.catalogue import ATTACKS

    rows = []
    for name, each in ATTACKS.items():
        strength = f"{each.strength.meaning} ({each.strength.default})" if each.strength else ""
        rows.append([name, each.summary, NEEDS[each.need()], strength, str(each.epochs)])
    rows.append([CLEANSE, "look for a backdoor; writes no file", NEEDS["labels"], "", ""])
    rows.append(
        [
            FRAME,
            "forge a model that accuses another client",
            NEEDS["labels"],
            "size of the forged mark (0.5)",
            "",
        ]
    )
    say_table(["attack", "what it does", "needs", "--strength", "--epochs"], rows)
    raise typer.Exit


def attack(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The attack. --list shows them all.")],
    copies: Annotated[
        list[Path] | None, typer.Argument(metavar="COPY...", help="The copy, or several, oldest first.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.safetensors",
            help="The attacked model. It replaces only a .safetensors file that is no input and belongs to "
            "no run. For an adapter, a name without that suffix gives a PEFT folder.",
        ),
    ] = None,
    run: Annotated[Path | None, typer.Option(help="Take the model, data and training from this run.")] = None,
    config: Annotated[Path | None, typer.Option(help="Or take them from this configuration.")] = None,
    client: Annotated[
        str, typer.Option(help="The leaker has this client's share of the data. Its number will do.")
    ] = "client-0",
    data: Annotated[
        Path | None, typer.Option(help="The leaker's own data, in place of a share of the run's.")
    ] = None,
    model: ModelFactory = None,
    strength: Annotated[float | None, typer.Option(help="--list gives its meaning and default.")] = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=0, help="Epochs of training after any attack's edit. Default: by attack."),
    ] = None,
    lr: Annotated[float | None, typer.Option(help="Default: the training rate.")] = None,
    optimizer: Annotated[Optimizer | None, typer.Option(help="Default: the one used in training.")] = None,
    seed: Annotated[
        int,
        typer.Option(
            min=0, max=2**63 - 1, help="Fixes the attack's random choices, except the keys of overwrite."
        ),
    ] = 0,
    plot: Annotated[list[str] | None, typer.Option(help="frame, without copies: a plot to stage.")] = None,
    route: Annotated[list[str] | None, typer.Option(help="frame: a way to guess the victim's code.")] = None,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print attack, out, accuracy_before (of the last copy) and accuracy as JSON. Both "
            "accuracies are null without a test split.",
        ),
    ] = False,
    _: Annotated[
        bool, typer.Option("--list", is_eager=True, callback=_show_attacks, help="Show the attacks and stop.")
    ] = False,
) -> None:
    """Remove the mark from a copy, or forge another client's. Then see what `trace` makes of it."""
    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f"--lr must be a positive number, not {lr}.")
    share = _client_number(client)
    from fedwitness.evidence.reading import Evidence
    from fedwitness.research.attacks.framing.forging import forge_from_copies
    from fedwitness.research.attacks.removal.catalogue import apply_attack, find_attack
    from fedwitness.research.attacks.removal.workshop import Workshop
    from fedwitness.settings import load_settings

    if name != FRAME and (plot or route):
        raise InputError(f"--plot and --route are for the attack {FRAME}.")
    if name == FRAME and not copies:
        from fedwitness.cli.framing import stage_plots

        if run or not config or any(given is not None for given in (data, strength, epochs, lr, optimizer)):
            raise InputError(
                f"Without copies, {FRAME} stages new federations, and takes all their settings from --config."
            )
        return stage_plots(load_settings(config), model_from(model), plot or [], route or [], out, as_json)
    if not copies:
        raise InputError("Give the copy to attack, after the attack's name.")
    if name == FRAME and (plot or any(given is not None for given in (epochs, lr, optimizer))):
        raise InputError(f"With copies, {FRAME} takes neither --plot nor options for training.")
    need = "labels" if name in (CLEANSE, FRAME) else find_attack(name).need(epochs)
    if name != CLEANSE:
        _check_output(out, [*copies, *filter(None, [data])])
    elif len(copies) > 1 or any(given is not None for given in (out, strength, epochs, lr, optimizer)):
        raise InputError(f"{CLEANSE} examines one copy. It writes no file, and has no training or strength.")
    if run and not config:
        workshop = Workshop(Evidence.open(run), model_from(model), data, share, seed)
    elif config and not run:
        workshop = Workshop(load_settings(config), model_from(model), data, share, seed)
    else:
        raise InputError("Give exactly one of --run and --config.")
    if out:
        workshop.check_output(out)
    leaker, states = workshop.equipped(need, name), workshop.load(copies, need)
    if out is None:
        return _cleanse(workshop, states[0], as_json)

    before = workshop.score(states[-1])
    if name == FRAME:
        attacked = forge_from_copies(workshop.leaker, states, route or [], strength)
    else:
        attacked = apply_attack(
            name,
            leaker,
            states,
            strength=strength,
            epochs=epochs,
            lr=lr,
            optimizer=optimizer and optimizer.value,
        )
    if _finite_names(states[-1]) - _finite_names(attacked):  # a mask may hold infinities from the start
        raise InputError("The attack diverged, so nothing was written. Lower --lr or --strength.")
    after = workshop.score(attacked)
    workshop.write(attacked, out)
    if as_json:
        say_json({"attack": name, "out": str(out), "accuracy_before": before, "accuracy": after})
    else:
        say(f"Wrote {out}." + ("" if after is None else f" Accuracy went from {before:.1%} to {after:.1%}."))


def _check_output(out: Path | None, inputs: list[Path]) -> None:
    if out is None:
        raise InputError("Give --out: the file for the attacked model.")
    if out.exists() and any(out.resolve().is_relative_to(kept.resolve()) for kept in inputs):
        raise InputError(f"{out} is one of the inputs, and would be overwritten.")


def _finite_names(state: "State") -> set[str]:
    return {name for name, tensor in state.items() if tensor.isfinite().all()}


def _client_number(client: str) -> int:
    if not (found := re.fullmatch(r"(?:client-)?([0-9]{1,9})", client)):
        raise InputError(f'--client must be a simulated client, such as client-3 or 3, not "{client}".')
    return int(found[1])


def _cleanse(workshop: "Workshop", state: "State", as_json: bool) -> None:
    from fedwitness.research.attacks.removal.cleanse import neural_cleanse

    score = workshop.score(state)
    found = neural_cleanse(workshop.leaker, state)
    if as_json:
        say_json({"attack": CLEANSE, "accuracy": score, **vars(found)})
        return
    say_table(
        ["class", "smallest mask"], [[str(at), f"{size:.1f}"] for at, size in enumerate(found.mask_sizes)]
    )
    say(f"Anomaly index {found.anomaly_index:.2f}. Above 2, the method calls a model backdoored.")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(attack)
