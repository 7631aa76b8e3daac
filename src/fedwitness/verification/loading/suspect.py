"""From a path to whole models."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.tensors import State
from fedwitness.verification.loading import shards
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.encodings import plain_weights
from fedwitness.verification.loading.formats import read_contents
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.search import find_copies
from fedwitness.verification.loading.selection import select_states
from fedwitness.verification.loading.tree import Contents, listed, printable


@dataclass(frozen=True)
class Suspect:
    """What a suspect file holds. Labels and notes quote the file, so treat them as untrusted text."""

    states: dict[str, State]  # each whole copy of the model by label, the main one first
    sha256: str  # of the file; for several files, of the `sha256sum` listing that the notes name
    form: str
    notes: tuple[str, ...]  # what was undone to get the states


def load_suspect(path: Path, template: Mapping[str, Tensor]) -> Suspect:
    """Read a checkpoint, a shard index or a folder as data, and find the model that `template` describes.

    `template` is the state_dict of the run's unmarked model. Each state has exactly its names, with floating
    tensors as finite float32 on the CPU, but keeps the suspect's own widths. Raises `InputError`, and nothing
    else, unless a whole model is found.
    """
    blueprint = Blueprint(template)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _load(shards.checkpoint_in(path) if path.is_dir() else path, blueprint)
    except InputError as error:
        raise InputError(f"Cannot use {path}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # the parsers underneath fail in every possible way on damaged bytes
        detail = printable(f"{type(error).__name__}: {error}".partition("\n")[0][:160])
        raise InputError(f"Cannot use {path}: it is truncated or damaged ({detail}).") from error


def _load(path: Path, blueprint: Blueprint) -> Suspect:
    budget = Budget(blueprint.tensors)
    folder = Folder(path.parent, budget)
    content = folder.read(path.name)
    if names := shards.shards_listed(content):
        return _suspect(shards.read_shards(names, folder, budget), folder, blueprint)
    contents = read_contents(content, folder, budget)
    try:
        return _suspect(contents, folder, blueprint)
    except InputError:  # it may be one shard of several
        if index := shards.index_naming(path):
            return _load(index, blueprint)
        if not (names := shards.numbered_siblings(path.name)):
            raise
    budget = Budget(blueprint.tensors)
    folder = Folder(path.parent, budget)
    return _suspect(shards.read_shards(names, folder, budget), folder, blueprint)


def _suspect(contents: Contents, folder: Folder, blueprint: Blueprint) -> Suspect:
    tensors, decoding_notes = plain_weights(contents.tensors, blueprint.tensors)
    copies = find_copies(tensors, blueprint, ordered=contents.ordered)
    states, placing_notes = select_states(copies, tensors, blueprint)
    notes = [*contents.notes, *decoding_notes, *placing_notes]
    if len(folder.files_read) > 1:
        names = listed(map(printable, folder.files_read))
        notes.append(f"the digest is the SHA-256 of the sha256sum listing of {names}")
    return Suspect(states, folder.digest(), contents.form, tuple(dict.fromkeys(notes)))
