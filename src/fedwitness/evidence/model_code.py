"""The source of a user's own model, kept with the run so that the folder can be moved."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from fedwitness.evidence import paths
from fedwitness.settings.task import ModelSettings


def model_code(settings: ModelSettings) -> dict[str, bytes]:
    """Collect the factory's module and what it imports from its folder. An installed one needs no copy."""
    kept: dict[str, bytes] = {}
    wanted = [settings.factory.partition(":")[0]] if settings.factory else []
    while wanted:
        for path in _files_of(wanted.pop(), settings.folder):
            relative = path.relative_to(settings.folder)
            name = f"{paths.MODEL_CODE}/{relative.as_posix()}"
            if name not in kept:
                kept[name] = path.read_bytes()
                wanted.extend(_imports(kept[name], relative.parent.parts))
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
