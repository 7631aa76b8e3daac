"""Calling the user's `module:function` from the folder that holds it."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from torch import nn

from fedwitness.errors import InputError

# What each folder's factory imported from that folder. Only the latest folder's are in sys.modules.
_imported: dict[Path, dict[str, ModuleType]] = {}


def call_factory(factory: str, folder: Path) -> nn.Module:
    """Import and call `module:function`. Raises InputError unless it returns a torch module."""
    with _imported_function(factory, folder) as function:
        model = function()
    if not isinstance(model, nn.Module):
        raise InputError(f"model.factory {factory} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def find_factory(factory: str, folder: Path) -> None:
    """Check that the factory can be imported, without calling it. Raises InputError."""
    with _imported_function(factory, folder) as function:
        inspect.signature(function).bind()


@contextmanager
def _imported_function(factory: str, folder: Path) -> Iterator[Callable[[], object]]:
    module_name, function_name = factory.split(":")
    try:
        with _importing_from(folder.resolve(), module_name.partition(".")[0]):
            yield getattr(importlib.import_module(module_name), function_name)
    except (Exception, SystemExit) as error:
        missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        cause = f"{folder} has no module {module_name}" if missing else f"{type(error).__name__}: {error}"
        if missing and module_name.endswith(".py"):
            cause += "; leave out the .py"
        raise InputError(f"model.factory {factory} failed: {cause}") from error


@contextmanager
def _importing_from(folder: Path, package: str) -> Iterator[None]:
    importlib.invalidate_caches()
    for modules in _imported.values():
        for name, module in modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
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
