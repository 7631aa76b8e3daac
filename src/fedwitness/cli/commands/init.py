import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwitness.errors import InputError
from fedwitness.reports.terminal import say, say_table


def _flag(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False)


def init(
    context: typer.Context,
    config: Annotated[Path, typer.Argument(metavar="[CONFIG.toml]", help="The file to write.")] = Path(
        "fedwitness.toml"
    ),
    mode: Annotated[
        str | None, _flag("simulation|deployment", "On this machine (the default), or across machines.")
    ] = None,
    data: Annotated[
        str | None,
        _flag(
            "PATH|NAME",
            "Default: fashion-mnist-sample. In a deployment: the server's test data; default: none.",
        ),
    ] = None,
    partition: Annotated[
        str | None, _flag("iid|dirichlet|classes", "How a simulation shares it out. Default: iid.")
    ] = None,
    input_shape: Annotated[
        str | None, _flag("C,H,W", "For a deployment without --data. Default: 1,28,28.")
    ] = None,
    classes: Annotated[
        str | None, _flag("N|NAME,NAME", "For a deployment without --data. Default: 10.")
    ] = None,
    label: Annotated[
        str | None,
        _flag(
            "COLUMN", "For a .csv or .tsv file: the column to predict. Default: label. The model is then mlp."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        _flag(
            "NAME=KIND",
            "Read a table's column as number, date or category, or ignore it. Repeat for more. It "
            "alone does not end the questions.",
        ),
    ] = None,
    clients: Annotated[str | None, _flag("N", "How many take part. Default: 10.")] = None,
    model: Annotated[
        str | None,
        _flag(
            "NAME|MODULE:FUNCTION", "Built in, or your own; FILE.py:FUNCTION works too. Default: small-cnn."
        ),
    ] = None,
    rounds: Annotated[str | None, _flag("N", "Rounds of training. Default: 10.")] = None,
    epochs: Annotated[
        str | None,
        _flag("N", "A client's epochs in each round. Default: 1; for a table auto, which is 50 steps."),
    ] = None,
    batch_size: Annotated[str | None, _flag("N", "Examples in each step. Default: 32.")] = None,
    lr: Annotated[
        str | None, _flag("RATE", "The clients' learning rate. Default: 0.01, or 0.03 for a table.")
    ] = None,
    rule: Annotated[str | None, _flag("NAME", "The aggregation rule, such as rfa. Default: fedavg.")] = None,
    epsilon: Annotated[
        str | None, _flag("E", "Client-level differential privacy's budget. Default: none.")
    ] = None,
    threat: Annotated[
        str | None,
        _flag(
            "none|one-round|anything",
            "What malicious clients may do. Writes settings that are certified against it, and states "
            "their cost in accuracy. Default: none.",
        ),
    ] = None,
    attackers: Annotated[
        str | None, _flag("N", "How many may be malicious. Default: 1. Alone, it means --threat anything.")
    ] = None,
    defaults: Annotated[bool, typer.Option("--defaults", help="Ask nothing, even with no flag.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented configuration. Asks questions, unless a flag answers any of them.

    Paths are rewritten to lead there from the file's folder. The model is never run, and data is read only if
    it is a table, or for --threat one-round. For a table, it shows how it took each column and which values
    the sites will get, and writes that as data.columns. A column that is not plainly a category is asked
    about on a terminal, and otherwise left out.
    """
    from fedwitness.cli.wizard import Wizard
    from fedwitness.settings.starter import starter_file

    if config.is_dir():
        raise InputError(f"{config} is a folder. Name a file, such as {config / 'fedwitness.toml'}.")
    if config.exists() and not force:
        raise InputError(f"{config} exists. Choose another name, or replace it with --force.")
    flags = {
        name.replace("_", "-"): answer
        for name, answer in context.params.items()
        if name != "config" and isinstance(answer, str)
    }
    if stray := [each for each in column or () if "=" not in each]:
        raise InputError(f"--column takes NAME=KIND, such as ward=category, and not {stray[0]!r:.60}.")
    kinds = (each.rpartition("=") for each in column or ())
    wizard = Wizard(config.parent, {name: kind.strip().lower() for name, _, kind in kinds})
    if flags or defaults:
        wizard.fill(flags)
    else:
        wizard.ask()
    try:
        notes = wizard.columns.notes if wizard.columns else {}
        content = starter_file(wizard.choices, wizard.deployed, notes).encode()
    except UnicodeEncodeError:
        raise InputError("A path is not UTF-8 text, which TOML requires. Rename it.") from None
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("wb" if force else "xb") as file:
        file.write(content)
    command = (
        "provision {} --out fed --address HOST --site NAME" if wizard.deployed else "simulate {} --out run"
    )
    if wizard.columns:
        say_table(["column", "read as", "values that every site gets, or a note"], wizard.columns.rows)
        say(f"To read a column in another way, edit [data.columns] in {config}.")
    if cover := wizard.cover:
        chosen = ", ".join(f"{key}={value}" for key, value in (cover.needed | cover.advised).items())
        for paragraph in (cover.covers, cover.cost, f"Set for this: {chosen}."):
            say(textwrap.fill(paragraph, 100))
    say(f"Wrote {config}. Next:\n  fedwitness {command.format(shlex.quote(str(config)))}")
    if cover:
        data_flag = " --data TEST_DATA" * (not {"data.name", "data.path"} & wizard.choices.keys())
        say(f"After training:\n  fedwitness certify run --attackers {wizard.attackers}{data_flag}")


def register(app: typer.Typer) -> None:
    """Add this module's command to `app`."""
    app.command()(init)
