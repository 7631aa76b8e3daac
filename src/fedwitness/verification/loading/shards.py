"""Checkpoints that are spread over several files."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.disk import Folder, inside, open_regular
from fedwitness.verification.loading.distcp import INDEX_FILE
from fedwitness.verification.loading.formats import HEAD, format_of, read_contents
from fedwitness.verification.loading.limits import MAX_FILES, MAX_INDEX_BYTES, MAX_NAME, Budget
from fedwitness.verification.loading.tree import Contents, natural_key, printable

_MAX_JSON_BYTES = 4 * MAX_INDEX_BYTES  # read in looking for an index: a tokeniser's files may come first
_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\b.*)")
# The names that transformers and PEFT load from a folder, in their order of preference: a model, an adapter.
_USUAL = (
    (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    ("adapter_model.safetensors", "adapter_model.bin"),
)
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state\w*)\.(pt|pth|bin)")


class CheckpointFiles(NamedTuple):
    """Which files make up one checkpoint."""

    path: Path  # the file to read, or one in the folder of `parts`
    parts: Sequence[str] = ()  # the files to read as shards instead
    notes: Sequence[str] = ()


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


def read_shards(names: Sequence[str], folder: Folder, budget: Budget, blueprint: Blueprint) -> Contents:
    """The tensors of the named shards, as one file's."""
    if len(names) > MAX_FILES:
        raise InputError(f"it has more than {MAX_FILES:,} shards.")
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


def set_around(shard: Path) -> CheckpointFiles | None:
    """The checkpoint that the file is one shard of, if there is one."""
    if shard.suffix == ".distcp" and (shard.parent / INDEX_FILE).exists():
        return CheckpointFiles(inside(shard.parent, INDEX_FILE))
    _, indexes = _survey(shard.parent)
    if index := next((index for index, names in indexes.items() if shard.name in names), None):
        return CheckpointFiles(inside(shard.parent, index))
    return CheckpointFiles(shard, names) if len(names := numbered_siblings(shard.name)) > 1 else None


def checkpoint_in(folder: Path) -> CheckpointFiles:
    """The checkpoint in a folder: the one that its library would load, or else the only one."""
    models, indexes = _survey(folder)
    if INDEX_FILE in models:
        return CheckpointFiles(inside(folder, INDEX_FILE))
    in_indexes = {name for names in indexes.values() for name in names}
    choices = [*indexes, *(name for name in models if name not in in_indexes)]
    choices = [name for name in choices if not _TRAINER_STATE.fullmatch(name)] or choices
    choices = [name for name in choices if name == min({name, *numbered_siblings(name)} & set(choices))]
    if not choices:
        raise InputError("the folder holds no checkpoint.")
    chosen = [usual[0] for names in _USUAL if (usual := [name for name in names if name in choices])]
    chosen = chosen or list(indexes) or choices
    if len(chosen) > 1 and chosen[-1] not in _USUAL[-1]:
        names = listed(map(printable, chosen))
        raise InputError(f"the folder holds several checkpoints ({names}). Name one of them.")
    others = [printable(name) for name in choices if name not in chosen]
    notes = [f"did not read these other checkpoints in the folder: {listed(others)}"] if others else []
    parts = [part for name in chosen for part in indexes.get(name, [name])] if len(chosen) > 1 else []
    return CheckpointFiles(inside(folder, chosen[0]), parts, notes)


def _survey(folder: Path) -> tuple[list[str], dict[str, list[str]]]:
    """The model files of a folder, and its shard indexes with the files that each names."""
    models, indexes = [], {}
    json_bytes_left = _MAX_JSON_BYTES
    for path in sorted(itertools.islice(folder.iterdir(), MAX_FILES)):
        try:
            with open_regular(path) as file:
                head = file.read(HEAD)
                if format_of(head):
                    models.append(path.name)
                elif head.lstrip().startswith(b"{") and json_bytes_left > 0:
                    content = head + file.read(MAX_INDEX_BYTES)
                    json_bytes_left -= len(content)
                    if names := shards_listed(Blob.of(content)):
                        indexes[path.name] = names
        except (OSError, RuntimeError, InputError):  # an unreadable neighbour is no part of the suspect
            continue
    return models, indexes
