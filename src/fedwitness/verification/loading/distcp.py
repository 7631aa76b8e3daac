"""Folders from torch.distributed.checkpoint: a pickled index, and files of pieces that torch.save wrote."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.archives import Archive
from fedwitness.verification.loading.arrays import Decoder, checked_shape
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_FILES, MAX_NAME, Budget
from fedwitness.verification.loading.pickles import InertObject
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, flatten, natural_key, printable

INDEX_FILE = ".metadata"
_Piece = tuple[tuple[int, ...], Stored]  # where it starts in the whole tensor, and its values


def is_index(root: Any) -> bool:
    """Whether an unpickled object is a distributed checkpoint's index."""
    return isinstance(root, InertObject) and isinstance(root.state, dict) and "storage_data" in root.state


def read_distcp(index: InertObject, folder: Folder, budget: Budget) -> Contents:
    """The tensors that the index lists. The parts in missing shards read as zeros, with a note."""
    places = [(key.original.state, place.state) for key, place in index.state["storage_data"].items()]
    files = {_text(place["relative_path"]) for _, place in places}
    if len(files) > MAX_FILES:
        raise InputError(f"it has more than {MAX_FILES:,} shards.")
    absent = {name for name in files if not folder.has(name)}
    if absent == files:
        absent = set()  # opening the first then says that it is missing
    decoder, pieces = Decoder(budget), defaultdict(list)
    for key, place in places:
        if key.get("offset") is None or place["relative_path"] in absent:  # only tensors have an offset
            continue
        if place.get("transform_descriptors"):
            raise InputError(
                "its pieces are compressed. In a sandbox, join them with torch's dcp_to_torch_save."
            )
        data = folder.open_named_by_suspect(place["relative_path"]).part(place["offset"], place["length"])
        if isinstance(piece := decoder.decode(Archive(data, budget).saved_object()), Stored) and piece.size:
            pieces[_text(key["fqn"])].append((tuple(key["offset"].args[0]), piece))
    described = index.state["state_dict_metadata"]
    tensors = {
        name: _joined(checked_shape(described[name].state["size"].args[0], budget), pieces[name])
        for name in sorted(pieces, key=natural_key)
    }
    # The index lists tensors rank by rank, so its order is not the model's.
    contents = flatten(tensors, "torch.distributed.checkpoint", budget, ordered=False)
    if absent:
        names = listed(map(printable, sorted(absent)))
        contents.notes.append(f"these shards are missing, and their parts of a tensor read as zeros: {names}")
    return contents


def _text(name: Any) -> str:
    """The name, checked to be text before it is hashed: hashing a crafted tuple can take for ever."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise ValueError("impossible name in the index")
    return name


def _joined(shape: tuple[int, ...], pieces: list[_Piece]) -> Stored:
    for start, piece in pieces:
        if not all(0 <= a <= size - b for a, b, size in zip(start, piece.shape, shape, strict=True)):
            raise ValueError("a piece lies outside its tensor")
    first = pieces[0][1]
    if first.shape == shape:
        return first

    def read() -> Tensor:
        whole = torch.zeros(shape, dtype=first.dtype)
        for start, piece in pieces:
            whole[tuple(slice(a, a + b) for a, b in zip(start, piece.shape, strict=True))] = piece.read()
        return whole

    return Stored(shape, first.dtype, read)
