"""Checkpoints that are spread over several files."""

import itertools
import json
import re
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.disk import Folder, inside, open_regular
from fedwitness.verification.loading.formats import HEAD, format_of, read_contents
from fedwitness.verification.loading.limits import MAX_INDEX_BYTES, MAX_NAME, Budget
from fedwitness.verification.loading.tree import Contents, listed, natural_key, printable

MAX_FOLDER_ENTRIES = 1000  # the largest public models have a few hundred shards
_MAX_JSON_BYTES = 4 * MAX_INDEX_BYTES  # read in looking for an index: a tokeniser's files may come first
_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\b.*)")


def shards_listed(file: Blob) -> list[str]:
    """The files that a shard index names; none if the content is no such index."""
    if file.size > MAX_INDEX_BYTES or format_of(file.head(HEAD)):
        return []
    if b'"weight_map"' not in (content := file.read()):
        return []
    try:
        names = set(json.loads(content)["weight_map"].values())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return sorted(names) if all(isinstance(name, str) for name in names) else []


def numbered_siblings(name: str) -> list[str]:
    """Every part of a set named like model-00001-of-00003.safetensors."""
    match = _NUMBERED.fullmatch(name)
    if not match:
        return []
    return [f"{match[1]}{n:0{len(match[2])}}{match[3]}" for n in range(1, int(match[4]) + 1)]


def read_shards(names: list[str], folder: Folder, budget: Budget, blueprint: Blueprint) -> Contents:
    if len(names) > MAX_FOLDER_ENTRIES:
        raise InputError(f"it has more than {MAX_FOLDER_ENTRIES:,} shards.")
    present = [name for name in names if folder.has(name)] or names
    parts = [read_contents(folder.open_named_by_suspect(name), folder, budget, blueprint) for name in present]
    notes = [note for part in parts for note in part.notes]
    if absent := [printable(name[:MAX_NAME]) for name in names if name not in present]:
        notes.append(f"these shards are missing: {listed(absent)}")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) < sum(len(part.tensors) for part in parts):
        raise InputError("two of its shards hold a tensor of the same name.")
    return Contents(
        {name: tensors[name] for name in sorted(tensors, key=natural_key)},
        f"{parts[0].form} in {len(parts)} shards",
        ordered=False,
        notes=notes,
        metadata={key: value for part in parts for key, value in part.metadata.items()},
    )


def set_around(shard: Path) -> tuple[Path, list[str]] | None:
    """If the file is one shard of several: their index, or else the file and all their names."""
    _, indexes = _survey(shard.parent)
    if index := next((index for index, names in indexes.items() if shard.name in names), None):
        return inside(shard.parent, index.name), []
    return (shard, names) if len(names := numbered_siblings(shard.name)) > 1 else None


def checkpoint_in(folder: Path) -> Path:
    """The one checkpoint in a folder: its shard index, its only model file or its first numbered shard."""
    models, indexes = _survey(folder)
    if models and not indexes and {path.name for path in models} <= set(numbered_siblings(models[0].name)):
        models = models[:1]
    choices = list(indexes) or models
    if not choices:
        raise InputError("the folder holds no checkpoint.")
    if len(choices) > 1:
        names = listed(printable(path.name) for path in choices)
        raise InputError(f"the folder holds several checkpoints ({names}). Name one of them.")
    return inside(folder, choices[0].name)


def _survey(folder: Path) -> tuple[list[Path], dict[Path, list[str]]]:
    """The model files of a folder, and its shard indexes with the files that each names."""
    models, indexes = [], {}
    json_bytes_left = _MAX_JSON_BYTES
    for path in sorted(itertools.islice(folder.iterdir(), MAX_FOLDER_ENTRIES)):
        try:
            with open_regular(path) as file:
                head = file.read(HEAD)
                if format_of(head):
                    models.append(path)
                elif head.lstrip().startswith(b"{") and json_bytes_left > 0:
                    content = head + file.read(MAX_INDEX_BYTES)
                    json_bytes_left -= len(content)
                    if names := shards_listed(Blob.of(content)):
                        indexes[path] = names
        except (OSError, RuntimeError, InputError):  # an unreadable neighbour is no part of the suspect
            continue
    return models, indexes
