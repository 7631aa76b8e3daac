"""Calling the user's `module:function` from the folder that holds it."""

import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fedwitness.errors import InputError

# What each folder's factory imported from that folder. Only the latest folder's are in sys.modules.
_imported: dict[Path, dict[str, ModuleType]] = {}
_turn = threading.RLock()  # the groups of a deployment call their rule from threads of their own


def call_factory(factory: str, folder: Path) -> nn.Module:
    """Import and call `module:function`. Raises InputError unless it returns a torch module."""
    with imported_function("model.factory", factory, folder) as function:
        model = function()
    if not isinstance(model, nn.Module):
        raise InputError(f"model.factory {factory} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def find_factory(factory: str, folder: Path) -> None:
    """Check that the factory can be imported, without calling it. Raises InputError."""
    with imported_function("model.factory", factory, folder) as function:
        inspect.signature(function).bind()


def forget_modules(folder: Path) -> None:
    """Have the modules that functions brought in from that folder run anew when they are next needed."""
    with _turn:
        _hide(_imported.pop(folder.resolve(), {}))


@contextmanager
def imported_function(setting: str, name: str, folder: Path) -> Iterator[Callable[..., Any]]:
    """Import `module:function` for the block. Any failure there is an InputError that names the setting."""
    module_name, function_name = name.split(":")
    try:
        with _turn, _importing_from(folder.resolve(), module_name.partition(".")[0]):
            yield getattr(importlib.import_module(module_name), function_name)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        cause = f"{folder} has no module {module_name}" if missing else f"{type(error).__name__}: {error}"
        if missing and module_name.endswith(".py"):
            cause += "; leave out the .py"
        raise InputError(f"{setting} {name} failed: {cause}{_place(error, folder.resolve())}") from error


def _place(error: BaseException, folder: Path) -> str:
    """The last line of the user's own modules that the error passed through."""
    files = {getattr(module, "__file__", None) for module in _imported.get(folder, {}).values()}
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename in files]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def _hide(modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]


@contextmanager
def _importing_from(folder: Path, package: str) -> Iterator[None]:
    sys.path_importer_cache.pop(str(folder), None)  # its files may be new
    for modules in _imported.values():
        _hide(modules)
    shadowed = {}
    spec = PathFinder.find_spec(package, [str(folder)])
    if spec and spec.origin and package in sys.modules and not _lives_in(folder, package):
        shadowed = {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) == package}
    before = set(sys.modules)
    own = _imported.setdefault(folder, {})
    sys.modules.update({name: module for name, module in own.items() if name not in before})
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        new = set(sys.modules) - before
        local = {top for top in map(_top, new) if top not in before and _lives_in(folder, top)}
        own.update({name: sys.modules[name] for name in new if _top(name) in local})
        sys.path.remove(str(folder))
        sys.modules.update(shadowed)


def _lives_in(folder: Path, package: str) -> bool:
    spec = getattr(sys.modules.get(package), "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(place and Path(place).parent == folder for place in places)


def _top(name: str) -> str:
    return name.partition(".")[0]
