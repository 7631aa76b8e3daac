"""Read the files of one checkpoint as if they were one."""

import json
import re
from collections import defaultdict

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.formats import HEAD, format_of, read_contents
from fedwitness.verification.loading.limits import MAX_FILES, MAX_INDEX_BYTES, MAX_NAME, Budget
from fedwitness.verification.loading.packed import unpack
from fedwitness.verification.loading.pieces import Piece, joined
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, natural_key, printable

# Tells apart files that give different tensors the same names: the ranks of Meta's format, of Megatron or
# DeepSpeed, of vLLM and of verl, and the arrays of an unpacked .npz.
RANK = re.compile(
    r"(?<=^consolidated\.)[0-9]+|^mp_rank_[0-9_]+|(?<=-rank-)[0-9]+(?=-part-)|world_size_[0-9]+_rank_[0-9]+"
    r"|^.*(?=\.npy$)"
)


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


def read_shards(names: list[str], folder: Folder) -> Contents:
    """The real tensors of the named files, and of the shards that any index among them lists."""
    names = [
        shard for name in names for shard in (folder.has(name) and shards_listed(folder.open(name))) or [name]
    ]
    if len(names) > MAX_FILES:
        raise InputError(f"it has more than {MAX_FILES:,} shards.")
    present = [name for name in names if folder.has(name)] or names
    parts = {name: read_contents(name, folder) for name in present}
    contents = parts[names[0]] if len(names) == 1 else _merged(parts, folder.budget)
    if absent := [printable(name[:MAX_NAME]) for name in names if name not in parts]:
        contents.notes.append(f"these shards are missing: {listed(absent)}")
    unpack(contents, folder.budget)
    return contents


def _merged(parts: dict[str, Contents], budget: Budget) -> Contents:
    by_name = defaultdict(list)
    for file, part in parts.items():
        prefix = printable(rank[0]) if (rank := RANK.search(file)) else ""
        for name, tensor in part.tensors.items():
            by_name[".".join(filter(None, (prefix, name)))].append(tensor)
    return Contents(
        {name: _whole(by_name[name], budget) for name in sorted(by_name, key=natural_key)},
        f"{next(iter(parts.values())).form} in {len(parts)} shards",
        notes=[note for part in parts.values() for note in part.notes],
        metadata={key: value for part in parts.values() for key, value in part.metadata.items()},
    )


def _whole(tensors: list[Stored], budget: Budget) -> Stored:
    pieces = [tensor for tensor in tensors if isinstance(tensor, Piece)]
    if len(pieces) == len(tensors):
        return joined(pieces, budget)
    if len(tensors) > 1:
        raise InputError("two of its shards hold a tensor of the same name.")
    return tensors[0]
