"""From the path that an auditor gives to the files of one checkpoint, and to their tensors."""

import copy
import re
from codecs import BOM_UTF8
from collections import defaultdict
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.archives import DESCRIPTION
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.disk import Folder, open_regular
from fedwitness.verification.loading.distcp import INDEX_FILE
from fedwitness.verification.loading.formats import HEAD, format_of
from fedwitness.verification.loading.limits import MAX_FILES, MAX_INDEX_BYTES, Budget
from fedwitness.verification.loading.shards import RANK, read_shards, shards_listed
from fedwitness.verification.loading.state import explained
from fedwitness.verification.loading.tree import Contents, printable

_MAX_JSON_BYTES = 4 * MAX_INDEX_BYTES  # read in looking for an index: a tokeniser's files may come first
_MAX_FOLDERS = 50  # searched below one that holds no checkpoint; a diffusion pipeline has about ten
_NUMBERED = re.compile(r"(.*-)([0-9]{1,5})(-of-(0{0,2}[0-9]{1,3})\b.*)")
# What differs between the files of one checkpoint.
_PART = re.compile(rf"[0-9]+(?=-of-[0-9])|(?:^shard|(?<=[0-9])-part)-[0-9]+|{RANK.pattern}")
# The names that torch, transformers and PEFT load, in their order of preference: a model, then an adapter.
_MODELS = [INDEX_FILE, DESCRIPTION, "model.safetensors", "model.safetensors.index.json"]
_MODELS += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
_ADAPTERS = ["adapter_model.safetensors", "adapter_model.bin"]
_TRAINER_STATE = re.compile(
    r"(^|/)(optimizer|scheduler|scaler|training_args|rng_state\w*|distrib_optim|\w*optim_states)\.(pt|pth|bin)$"
    r"|^(optim|extra_state)_world_size"
)

# The shards of each checkpoint, under the name of its index or else of its first shard.
_Found = dict[str, list[str]]


def read_checkpoint(path: Path, budget: Budget) -> tuple[Contents, Folder]:
    """The tensors of the checkpoint in a folder, or of a file with any other shards of its set."""

    def read(folder: Folder, names: list[str], notes: list[str]) -> tuple[Contents, Folder]:
        if not path.is_dir():
            folder.admit(path.name)
        contents = read_shards(names, folder)
        contents.notes[:0] = notes
        return contents, folder

    if path.is_dir():
        home, found = _only_home(path)
        chosen = _chosen(found)
        notes = [f"read the folder {printable(str(home.relative_to(path)))}"] * (home != path)
        if others := [printable(name) for name in found if name not in chosen]:
            notes.append(f"did not read these other checkpoints in the folder: {listed(others)}")
        return read(Folder(home, budget), [each for name in chosen for each in _to_read(name, found)], notes)
    found, notes = _checkpoints_in(path.parent) if path.suffix != ".npy" else {}, []
    whole = next((_to_read(name, found) for name in found if path.name in found[name]), [path.name])
    if whole != [path.name]:
        try:
            with explained("them"):
                return read(Folder(path.parent, copy.deepcopy(budget)), whole, notes)
        except InputError as error:  # the named file can be scored without the others
            notes = [f"did not read the other shards: {str(error).partition(': ')[2].rstrip('.')}"]
    return read(Folder(path.parent, budget), [path.name], notes)


def _to_read(name: str, found: _Found) -> list[str]:
    """An index stands for its shards, so that they are read from the very bytes that are hashed."""
    return found[name] if name in found[name] else [name]


def _only_home(top: Path) -> tuple[Path, _Found]:
    """The folder itself if it holds a checkpoint, or else the one folder below it that does."""
    homes, waiting = {}, [top]
    for folder in islice(waiting, _MAX_FOLDERS):
        if found := _checkpoints_in(folder):
            homes[folder] = found
            continue
        below = [path for path in islice(folder.iterdir(), MAX_FILES) if not path.is_symlink()]
        # Git and the hub's cache keep a second copy of each file.
        waiting += sorted(p for p in below if p.is_dir() and p.name != "blobs" and not p.name.startswith("."))
    if len(homes) > 1 or len(waiting) > _MAX_FOLDERS:
        names = listed(printable(str(home.relative_to(top))) for home in homes or waiting[1:])
        raise InputError(f"the folder holds no checkpoint itself, but several folders ({names}). Name one.")
    if not homes:
        raise InputError("the folder holds no checkpoint.")
    return homes.popitem()


def _chosen(found: _Found) -> list[str]:
    """The checkpoint that its library would load, with any adapter, or else the only one."""
    if usual := [
        present[0] for names in (_MODELS, _ADAPTERS) if (present := [n for n in names if n in found])
    ]:
        return usual
    chosen = [name for name in found if name not in found[name]] or list(found)
    if len(chosen) > 1:
        names = listed(map(printable, chosen))
        raise InputError(f"the folder holds several checkpoints ({names}). Name one of them.")
    return chosen


def _checkpoints_in(folder: Path) -> _Found:
    models, found = _survey(folder)
    if INDEX_FILE in models:
        models.remove(INDEX_FILE)
        found[INDEX_FILE] = [name for name in models if name.endswith(".distcp")]
    indexed, sets = set(chain(*found.values())), defaultdict(list)
    for name in [name for name in models if not _TRAINER_STATE.search(name)] or models:
        if name not in indexed:
            sets[_PART.sub("/", name)].append(name)
    for names in sets.values():
        if numbered := _NUMBERED.fullmatch(names[0]):  # its name tells which others should be there
            start, number, end, count = numbered.groups()
            names += [f"{start}{n:0{len(number)}}{end}" for n in range(1, int(count) + 1)]
        found[names[0]] = sorted(set(names))
    return found


def _survey(folder: Path) -> tuple[list[str], _Found]:
    """The model files of a folder, and its shard indexes with the files that each names."""
    models, indexes = [], {}
    json_bytes_left = _MAX_JSON_BYTES
    for path in sorted(islice(chain(folder.glob("*"), folder.glob("mp_rank_*/*")), 2 * MAX_FILES)):
        # An unreadable neighbour is no part of the suspect.
        with suppress(OSError, RuntimeError, InputError), open_regular(path) as file:
            head, name = file.read(HEAD), path.relative_to(folder).as_posix()
            if format_of(head):
                models.append(name)
            elif head.removeprefix(BOM_UTF8).lstrip().startswith(b"{") and json_bytes_left > 0:
                content = head + file.read(MAX_INDEX_BYTES)
                json_bytes_left -= len(content)
                if names := shards_listed(Blob.of(content)):
                    indexes[name] = names
    return models, indexes
