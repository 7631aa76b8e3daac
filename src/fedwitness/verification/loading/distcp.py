"""Folders from torch.distributed.checkpoint: a pickled index, and files of pieces of tensors."""

from collections import defaultdict
from functools import cache
from typing import Any

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.archives import Archive, saved_object
from fedwitness.verification.loading.arrays import Decoder
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_FILES, MAX_NAME
from fedwitness.verification.loading.pickles import InertObject
from fedwitness.verification.loading.pieces import Piece, joined
from fedwitness.verification.loading.safetensors_file import read_safetensors
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import Contents, flatten, natural_key, printable

INDEX_FILE = ".metadata"


def is_index(root: Any) -> bool:
    """Whether an unpickled object is a distributed checkpoint's index."""
    return isinstance(root, InertObject) and isinstance(root.state, dict) and "storage_data" in root.state


def read_distcp(index: InertObject, folder: Folder) -> Contents:
    """The tensors that the index lists. The parts in missing shards read as zeros, with a note."""
    places = [(key.original.state, place.state) for key, place in index.state["storage_data"].items()]
    files = {_text(place["relative_path"]) for _, place in places}
    if len(files) > MAX_FILES:
        raise InputError(f"it has more than {MAX_FILES:,} shards.")
    absent = {name for name in files if not folder.has(name)}
    if absent == files:
        absent = set()  # opening the first then says that it is missing
    budget, pieces = folder.budget, defaultdict(list)

    @cache
    def safetensors_in(name: str, start: int) -> Tensors:
        """With that format, all of a file's pieces have one offset, where its safetensors begin."""
        tail = (file := folder.open(name)).part(start, file.size - start)
        budget.held_bytes.spend(min(tail.size, int.from_bytes(tail.head(8), "little")))
        return read_safetensors(tail, budget)

    for key, place in places:
        if key.get("offset") is None or place["relative_path"] in absent:  # only tensors have an offset
            continue
        if place.get("transform_descriptors"):
            raise InputError(
                "its pieces are compressed. In a sandbox, join them with torch's dcp_to_torch_save."
            )
        name, file = _text(key["fqn"]), folder.open(place["relative_path"])
        if file.part(place["offset"], 4).read() == b"PK\x03\x04":
            archive = Archive(file.part(place["offset"], place["length"]), budget)
            piece = Decoder(budget).decode(saved_object(archive, archive.torch_folder or "", budget))
        else:
            piece = safetensors_in(place["relative_path"], place["offset"]).get(name)
        if isinstance(piece, Stored) and piece.size:
            pieces[name].append(Piece.at(key["offset"].args[0], piece))
    described = index.state["state_dict_metadata"]
    tensors = {
        name: joined(pieces[name], budget, described[name].state["size"].args[0])
        for name in sorted(pieces, key=natural_key)
    }
    # The index lists tensors rank by rank, so its order is not the model's.
    contents = flatten(tensors, "torch.distributed.checkpoint", budget)
    if absent:
        names = listed(map(printable, sorted(absent)))
        contents.notes.append(f"these shards are missing, and their parts of a tensor read as zeros: {names}")
    return contents


def _text(name: Any) -> str:
    """The name, checked to be text before it is hashed: hashing a crafted tuple can take for ever."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise ValueError("impossible name in the index")
    return name
