"""The `fedwitness` command."""

import atexit
import gc
import importlib
import inspect
import logging
import pkgutil
import sys
from typing import Annotated

import click
import typer
from typer.utils import get_params_from_function

from fedwitness.cli import commands
from fedwitness.errors import FedwitnessError, InputError
from fedwitness.reports.terminal import PlainFormatter, complain, one_line


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"fedwitness {version('fedwitness')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def build_command(wanted: str = "") -> click.Command:
    """Build `fedwitness`. If a module has the name of the `wanted` command, no other is loaded."""
    app = typer.Typer(
        help="Accountable federated learning: mark every copy, trace leaks, certify predictions.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # the pretty traceback prints local variables, secrets among them
    )
    app.callback()(_options)
    modules = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [each for each in modules if each.replace("_", "-") == wanted] or modules:
        importlib.import_module(f"{commands.__name__}.{name}").register(app)
    _restore_help(command := typer.main.get_command(app))
    return command


def _restore_help(command: click.Command) -> None:
    """Click 8.5 overwrites the help that Typer gives an argument, and Flower allows no later Typer."""
    for each in getattr(command, "commands", {}).values():
        _restore_help(each)
    declared = get_params_from_function(inspect.unwrap(command.callback)) if command.callback else {}
    for argument in command.params:
        if isinstance(argument, typer.core.TyperArgument):
            argument.help = declared[str(argument.name)].default.help


def main() -> None:
    # Torch and Flower load many objects that live to the end. Searching them all for garbage, as
    # they load and again at exit, would take a quarter of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    if logging.lastResort:  # it prints our warnings
        logging.lastResort.setFormatter(PlainFormatter())
    try:
        build_command(*sys.argv[1:2])(prog_name="fedwitness")
    except FedwitnessError as error:
        complain(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        complain(one_line(f"{error.filename}: {error.strerror}." if error.filename else str(error)))
        sys.exit(InputError.exit_code)
