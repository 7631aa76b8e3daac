"""From a path, or from tensors in memory, to the copies of the run's model that it holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from fedwitness.verification.loading.adapter_lists import take_adapter_list
from fedwitness.verification.loading.adapters import LowRank, take_adapters
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.checkpoints import read_checkpoint
from fedwitness.verification.loading.encodings import plain_weights
from fedwitness.verification.loading.in_memory import contents_of
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.orientation import oriented
from fedwitness.verification.loading.search import Search
from fedwitness.verification.loading.selection import Selection, select
from fedwitness.verification.loading.state import SuspectState, explained
from fedwitness.verification.loading.tree import Contents, printable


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
        return dict(state)


def load_suspect(path: Path, template: Mapping[str, Tensor]) -> Suspect:
    """Read a checkpoint, a shard index or a folder as data, and find the model that `template` describes.

    `template` is the state_dict of the run's unmarked model, without its adapters. It may be lazy. The
    states hold what could be placed, and go on reading from the file. Raises `InputError` if the file is
    bad, or holds neither a weight matrix of the model nor an adapter for one.
    """
    blueprint = Blueprint(template)
    with explained(str(path)):
        contents, folder = read_checkpoint(path, Budget(blueprint.own), blueprint)
        chosen = _place(
            contents, blueprint, str(path), lambda layers: read_adapter_config(folder, folder.budget, layers)
        )
    if len(folder.files_read) > 1:
        names = listed(map(printable, folder.files_read))
        chosen.notes.append(f"the digest is the SHA-256 of the sha256sum listing of {names}")
    notes = tuple(dict.fromkeys(chosen.notes))
    return Suspect(chosen.states, chosen.adapters, folder.digest(), contents.form, notes)


def suspect_from_tensors(tensors: Mapping[str, Any], template: Mapping[str, Tensor]) -> Suspect:
    """Place a state_dict that is in memory, as `load_suspect` places a file's. The digest is its tensors'."""
    blueprint, source = Blueprint(template), "the state_dict"
    with explained(source):
        contents, sha256 = contents_of(tensors, Budget(blueprint.own))
        chosen = _place(contents, blueprint, source, lambda _: unknown_scale("a state_dict does not say"))
    return Suspect(chosen.states, chosen.adapters, sha256, contents.form, tuple(dict.fromkeys(chosen.notes)))


def _place(
    contents: Contents, blueprint: Blueprint, source: str, config_for: Callable[[int], AdapterConfig]
) -> Selection:
    if contents.metadata:
        from fedwitness.verification.loading.gguf_layout import in_torchs_terms  # it needs the gguf extra

        contents = in_torchs_terms(contents, blueprint)
    tensors, adapters, adapter_notes = take_adapters(contents.tensors, blueprint)
    if not adapters:
        tensors, adapters = take_adapter_list(tensors, blueprint)
    tensors, decoding_notes = plain_weights(tensors, blueprint.tensors)
    tensors = oriented(tensors, blueprint)
    search = Search(tensors, blueprint, ordered=contents.ordered)
    config = config_in_gguf(contents.metadata)
    if adapters and config.alpha is None:
        config = config_for(sum(len(adapter.factors) for adapter in adapters))
    chosen = select(search, adapters, config, tensors, blueprint, source)
    chosen.notes = [*contents.notes, *decoding_notes, *chosen.notes, *adapter_notes, *config.notes]
    return chosen
