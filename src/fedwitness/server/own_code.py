"""Calling a user's own rule or attack, and keeping its state from one round to the next."""

import hashlib
import inspect
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.files import write_atomically
from fedwitness.models.factory import forget_modules, imported_function
from fedwitness.settings import Settings
from fedwitness.settings.section import OwnFunction

UNREADABLE = (pickle.PickleError, RuntimeError, EOFError, AttributeError, TypeError, ValueError, LookupError)


def load_own_code(settings: Settings) -> None:
    """Import the settings' own functions afresh, and raise InputError unless each takes its arguments.

    Afresh, since what a module noted in an earlier run of this process must not shape this one.
    """
    for own in settings.own_functions:
        forget_modules(own.folder)
    for own in settings.own_functions:
        with imported_function(own.setting, own.name, own.folder) as function:
            inspect.signature(function).bind(None, **own.options)


def call(own: OwnFunction, argument: object) -> Any:
    """Call the function with its options. Whatever it raises becomes an InputError that names it."""
    with imported_function(own.setting, own.name, own.folder) as function:
        return function(argument, **deepcopy(own.options))


@contextmanager
def taking_turn(
    own: OwnFunction, run: Path, seed: int, last: int | None, round: int
) -> Iterator[dict[str, Any]]:
    """Give the function's state as it left it in round `last`, and store it as that of `round`.

    It is read from the run folder every time, so a resumed run goes on as an unbroken one would, and a round
    that fails changes nothing. Torch's generator follows from `seed` within the block.
    """
    folder = run / paths.SECRETS / f"{own.setting}-state"  # it may hold single updates, without noise
    before, after = (folder / f"{number or 0:06}.pt" for number in (last, round))
    try:
        state = {} if last is None else _loaded(before.read_bytes())
    except (OSError, *UNREADABLE):
        raise InputError(
            f"{before} is missing or damaged, and {own} cannot go on without its state."
        ) from None
    with torch.random.fork_rng(devices=[]):
        digest = hashlib.sha256(f"{seed}/{round}/{own.setting}".encode()).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest[:7]))
        yield state
    try:
        torch.save(state, content := io.BytesIO())
        _loaded(content.getvalue())
    except UNREADABLE:
        raise InputError(
            f"{own} put something in round.state that cannot be stored. It takes tensors, Python's own "
            "numbers and text, and lists and dicts of those."
        ) from None
    folder.mkdir(mode=0o700, exist_ok=True)
    write_atomically(after, content.getvalue())
    for older in set(folder.glob("*.pt")) - {before, after}:
        older.unlink()


def _loaded(content: bytes) -> dict[str, Any]:
    return torch.load(io.BytesIO(content), weights_only=True)
