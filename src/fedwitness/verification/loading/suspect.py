"""From a path, or from tensors in memory, to the copies of the run's model that it holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.tensors import State
from fedwitness.verification.loading.adapter_config import (
    AdapterConfig,
    config_in_gguf,
    read_adapter_config,
    unknown_scale,
)
from fedwitness.verification.loading.checkpoints import read_checkpoint
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.finding.template import LowRank, OwnAdapter, Template
from fedwitness.verification.loading.in_memory import contents_of
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.selection import select
from fedwitness.verification.loading.state import SuspectState, explained
from fedwitness.verification.loading.stored import kept
from fedwitness.verification.loading.tree import Contents, printable

_KEPT_SHARE = 3  # one part in so many of the free memory may hold a suspect, which is read several times
Adapters = Mapping[str, OwnAdapter] | None


@dataclass(frozen=True)
class Suspect:
    """What a suspect file holds. Labels and notes quote the file, so treat them as untrusted text."""

    states: dict[str, SuspectState]  # each copy of the model, whole or in part, by label; the main one first
    # For every label, the unmerged adapters of that copy, by the template's name of the weight they change.
    adapters: dict[str, dict[str, LowRank]]
    sha256: str  # of the file; for several files, of the `sha256sum` listing that the notes name
    form: str
    notes: tuple[str, ...]  # what was undone to get the states, and what they lack

    def whole_model(self, purpose: str) -> State:
        """The main copy, read into memory, for a caller that must run it. `purpose` starts the refusal."""
        label, state = next(iter(self.states.items()))
        if self.adapters[label]:
            raise InputError(f"{purpose} needs a merged model, and the file holds unmerged adapters.")
        if state.missing:
            raise InputError(f"{purpose} needs the whole model, and the file lacks {listed(state.missing)}.")
        return {name: tensor.clone() for name, tensor in state.items()}


@dataclass(frozen=True)
class OpenSuspect:
    """A suspect's tensors, which are yet to be searched."""

    contents: Contents
    source: str  # what to call it in a message
    digest: Callable[[], str]  # of all that was read so far
    folder: Folder | None = None

    def find(self, template: Mapping[str, Tensor], adapters: Adapters = None) -> Suspect:
        """Find the unmarked model `template`, and its `adapters`. No key or code has any part in that."""
        with explained(self.source):
            chosen = select(
                self.contents.tensors, Template(template, adapters or {}), self._config, self.source
            )
        if self.folder and len(self.folder.files_read) > 1:
            names = listed(map(printable, self.folder.files_read))
            chosen.notes.append(f"the digest is the SHA-256 of the sha256sum listing of {names}")
        notes = tuple(dict.fromkeys([*self.contents.notes, *chosen.notes]))
        return Suspect(chosen.states, chosen.adapters, self.digest(), self.contents.form, notes)

    def _config(self, layers: int) -> AdapterConfig:
        if (config := config_in_gguf(self.contents.metadata)).alpha is not None:
            return config
        if self.folder is None:
            return unknown_scale("a state_dict does not say")
        return read_adapter_config(self.folder, self.folder.budget, layers)


def open_suspect(path: Path, like: Mapping[str, Tensor]) -> OpenSuspect:
    """Read a checkpoint, a shard index or a folder as data. It may be only so much larger than `like`."""
    with explained(str(path)):
        contents, folder = read_checkpoint(path, Budget(Template(like, {}).own))
    contents.tensors = kept(contents.tensors, psutil.virtual_memory().available // _KEPT_SHARE)
    return OpenSuspect(contents, str(path), folder.digest, folder)


def load_suspect(path: Path, template: Mapping[str, Tensor], adapters: Adapters = None) -> Suspect:
    """Open a suspect, and find in it the model that `template` describes.

    `template` is the state_dict of the run's unmarked model, and may be lazy. Its `adapters` are given apart.
    The states hold what could be placed, and go on reading from the file. Raises `InputError` if the file is
    bad, or holds neither a weight matrix of the model nor an adapter for one.
    """
    return open_suspect(path, template).find(template, adapters)


def suspect_from_tensors(
    tensors: Mapping[str, Any], template: Mapping[str, Tensor], adapters: Adapters = None
) -> Suspect:
    """Place a state_dict that is in memory, as `load_suspect` places a file's. The digest is its tensors'."""
    with explained(source := "the state_dict"):
        contents, sha256 = contents_of(tensors, Budget(Template(template, {}).own))
    return OpenSuspect(contents, source, lambda: sha256).find(template, adapters)
