"""Checkpoints that are spread over several files."""

import itertools
import json
import re
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.verification.loading.disk import Folder, inside, open_regular
from fedwitness.verification.loading.formats import format_of, read_contents
from fedwitness.verification.loading.limits import MAX_INDEX_BYTES, Budget
from fedwitness.verification.loading.tree import Contents, listed, natural_key, printable

MAX_FOLDER_ENTRIES = 1000
_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\b.*)")


def shards_listed(content: bytes) -> list[str]:
    """The files that a shard index names; none if the content is no such index."""
    if len(content) > MAX_INDEX_BYTES or format_of(content[:16]) or b'"weight_map"' not in content:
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


def read_shards(names: list[str], folder: Folder, budget: Budget) -> Contents:
    if len(names) > MAX_FOLDER_ENTRIES:
        raise InputError(f"it has more than {MAX_FOLDER_ENTRIES:,} shards.")
    parts = [read_contents(folder.read_named_by_suspect(name), folder, budget) for name in names]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) < sum(len(part.tensors) for part in parts):
        raise InputError("two of its shards hold a tensor of the same name.")
    return Contents(
        {name: tensors[name] for name in sorted(tensors, key=natural_key)},
        f"{parts[0].form} in {len(parts)} shards",
        ordered=False,
        notes=[note for part in parts for note in part.notes],
    )


def index_naming(shard: Path) -> Path | None:
    _, indexes = _survey(shard.parent)
    return next((index for index, names in indexes.items() if shard.name in names), None)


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
    json_bytes_left = 4 * MAX_INDEX_BYTES
    for path in sorted(itertools.islice(folder.iterdir(), MAX_FOLDER_ENTRIES)):
        try:
            with open_regular(path) as file:
                head = file.read(16)
                if format_of(head):
                    models.append(path)
                elif head.lstrip().startswith(b"{") and json_bytes_left > 0:
                    content = head + file.read(MAX_INDEX_BYTES)
                    json_bytes_left -= len(content)
                    if names := shards_listed(content):
                        indexes[path] = names
        except (OSError, RuntimeError, InputError):  # an unreadable neighbour is no part of the suspect
            continue
    return models, indexes
