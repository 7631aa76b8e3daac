"""A Flower app as a folder: its project file, the code that sites get, and loading its two halves."""

import hashlib
import importlib
import json
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any, Self, TypeVar

from flwr.app import UserConfig

from fedwitness.encoding import listed
from fedwitness.errors import FedwitnessError, InputError
from fedwitness.exclusions import PROJECT, ignored, matched
from fedwitness.files import reading
from fedwitness.flower._internals import flatten_dict

# A folder with one of these is an environment, a run, a federation or a kit. The last three hold secrets.
FOREIGN = (
    "pyvenv.cfg",
    "conda-meta",
    "ledger.jsonl",
    "secrets/mark.key",
    "server/federation.json",
    "kit.json",
)
MAX_BYTES = 256 << 20  # of code and included files: more is data, which a site keeps apart

Half = TypeVar("Half")


@dataclass(frozen=True)
class AppFolder:
    """A Flower app, as its project file describes it."""

    folder: Path
    components: dict[str, str]  # MODULE:NAME of "serverapp" and "clientapp"
    dependencies: list[str]
    config: UserConfig
    table: dict[str, Any]  # [tool.flwr.app]

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read the app's project file."""
        path = folder / PROJECT
        try:
            with reading(path):
                project = tomllib.loads(path.read_text("utf-8-sig"))
            app = project["tool"]["flwr"]["app"]
            components = {half: str(app["components"][half]) for half in ("serverapp", "clientapp")}
            needs = list(map(str, project.get("project", {}).get("dependencies", ())))
            return cls(folder, components, needs, flatten_dict(app.get("config")), app)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} names no serverapp and clientapp in [tool.flwr.app.components]."
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be used: {error}") from error

    def run_config(self, overrides: Mapping[str, Any]) -> UserConfig:
        """Give the app's run config with these overrides. Unknown keys are refused."""
        try:
            given = flatten_dict(dict(overrides))
        except ValueError as error:
            raise InputError(f"app.config cannot be used: {error}") from error
        if unknown := sorted(given.keys() - self.config.keys()):
            raise InputError(f"app.config has {listed(unknown)}, which {self.folder / PROJECT} does not.")
        return self.config | given

    def contents(self, include: Sequence[str]) -> tuple[list[str], list[str]]:
        """The files that sites get, and those that they do not.

        A file that .gitignore or fab-exclude keeps back is sent only if `include` has its very name.
        """
        found = []
        for parent, children, names in os.walk(self.folder, followlinks=True):
            above = {each.resolve() for each in (Path(parent), *Path(parent).parents)}
            children[:] = [name for name in children if _is_own(Path(parent, name), above)]
            found += [Path(parent, n).relative_to(self.folder).as_posix() for n in names if n[0] != "."]
        private = ignored(self.folder, found) | matched(self.table, "fab-exclude", found)
        offered = set(found) - (private - {PROJECT, *include})
        if idle := [each for each in include if not any(fnmatchcase(name, each) for name in offered)]:
            raise InputError(
                f"app.include has {listed(idle)}, which matches no file in {self.folder}. A file that "
                ".gitignore or fab-exclude keeps back must be given by its full name."
            )
        sent = {name for name in offered if name.endswith(".py")}
        if "fab-include" in self.table:
            sent = matched(self.table, "fab-include", sent)
        sent |= {name for name in offered if any(fnmatchcase(name, each) for each in (PROJECT, *include))}
        return sorted(sent), sorted(set(found) - sent)

    def read(self, names: Sequence[str]) -> dict[str, bytes]:
        with reading(self.folder):
            if sum((self.folder / name).stat().st_size for name in names) > MAX_BYTES:
                raise InputError(f"The files of {self.folder} for a kit take over {MAX_BYTES >> 20} MiB.")
            return {name: (self.folder / name).read_bytes() for name in names}

    def digest(self, files: Mapping[str, bytes]) -> str:
        """The digest of the code. It leaves out the run's config, which is sent with each message."""
        hashes = {
            name: hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
            for name, content in files.items()
            if name != PROJECT
        }
        return hashlib.sha256(json.dumps([self.components, hashes], sort_keys=True).encode()).hexdigest()

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Put the app's modules on the import path for the length of the block."""
        before = set(sys.modules)
        sys.path.insert(0, str(self.folder))
        # Its files may be new. `importlib.invalidate_caches` fails if two threads call it at once.
        sys.path_importer_cache.pop(str(self.folder), None)
        try:
            yield
        finally:
            sys.path.remove(str(self.folder))
            for name in set(sys.modules) - before:
                top = self.folder / name.partition(".")[0]
                if top.is_dir() or top.with_suffix(".py").is_file():
                    sys.modules.pop(name, None)

    def load(self, half: str, kind: type[Half]) -> Half:
        """Import one half of the app, which runs its code. Call it while the app is `importable`."""
        module, _, name = self.components[half].partition(":")
        try:
            found = reduce(getattr, name.split("."), importlib.import_module(module))
        except FedwitnessError:
            raise
        except ModuleNotFoundError as error:
            raise InputError(f"The app needs the module {error.name}, which is not installed.") from error
        except (Exception, SystemExit) as error:
            raise InputError(f"Loading {module}:{name} failed: {type(error).__name__}: {error}") from error
        if not isinstance(found, kind):
            raise InputError(f"{module}:{name} is {type(found).__name__}, not a {kind.__name__}.")
        return found


def _is_own(folder: Path, above: set[Path]) -> bool:
    is_litter = folder.name.startswith(".") or folder.name in ("__pycache__", "__MACOSX", "node_modules")
    return not (is_litter or folder.resolve() in above or any((folder / each).exists() for each in FOREIGN))
