"""The source of a user's own model, rule or attack, kept with the run so that the folder can be moved."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.settings import Settings
from fedwitness.settings.task import ModelSettings


def model_code(settings: ModelSettings) -> dict[str, bytes]:
    """Collect the factory's module and what it imports from its folder. An installed one needs no copy."""
    return _sources(settings.factory, settings.folder, paths.MODEL_CODE) if settings.factory else {}


def own_code(settings: Settings) -> dict[str, bytes]:
    """Collect the same of the user's own rule, attack and trigger."""
    kept: dict[str, bytes] = {}
    for own in settings.own_functions:
        kept |= _sources(own.name, own.folder, f"{paths.OWN_CODE}/{own.setting.partition('.')[0]}")
    return kept


def _sources(function: str, folder: Path, home: str) -> dict[str, bytes]:
    kept: dict[str, bytes] = {}
    wanted = [function.partition(":")[0]]
    while wanted:
        for path in _files_of(wanted.pop(), folder):
            relative = path.relative_to(folder)
            if (name := f"{home}/{relative.as_posix()}") not in kept:
                kept[name] = path.read_bytes()
                try:
                    wanted.extend(_imports(kept[name], relative.parent.parts))
                except (SyntaxError, ValueError) as error:
                    raise InputError(f"{path} is not valid Python: {error}") from error
    return kept


def code_digest(settings: ModelSettings) -> str:
    """Give the digest of all that builds the model, which the server and each site compare."""
    files = {name: source.replace(b"\r\n", b"\n").hex() for name, source in model_code(settings).items()}
    built = [settings.factory or settings.name or "small-cnn", settings.freeze_backbone, files]
    return hashlib.sha256(json.dumps(built, sort_keys=True).encode()).hexdigest()


def same_program(source: bytes, other: bytes) -> bool:
    """Whether two sources are the same Python, apart from comments and layout."""
    return source == other or ast.dump(ast.parse(source)) == ast.dump(ast.parse(other))


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    for part in module.split("."):
        yield from filter(Path.is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)
