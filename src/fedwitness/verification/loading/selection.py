"""Choose which of the copies in a file to trace, or explain why there is none."""

import re
from dataclasses import dataclass, field

import torch

from fedwitness.errors import InputError
from fedwitness.phrases import listed
from fedwitness.verification.loading.adapter_config import AdapterConfig
from fedwitness.verification.loading.adapters import LowRank, SavedAdapter
from fedwitness.verification.loading.assembly import Assembly
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.search import Search
from fedwitness.verification.loading.state import SuspectState, explained
from fedwitness.verification.loading.stored import Tensors

MAX_STATES = 4  # a model, its average, a teacher and a best-so-far; each one more takes a whole search
_NAMED_IN_NOTE = 20  # missing tensors: all those of a new head, without a page for a missing shard
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_MOMENTS = re.compile(
    r"(?<![a-z])(optim\w*|opt|exp_avg|moment\w*|velocity|grad\w*|variates?|[mv]|[mn]u)(?![a-z])",
    re.IGNORECASE,
)


@dataclass
class Selection:
    """The models to trace and their adapters, by label, and notes."""

    states: dict[str, SuspectState] = field(default_factory=dict)
    adapters: dict[str, dict[str, LowRank]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def select(
    search: Search,
    adapters: list[SavedAdapter],
    config: AdapterConfig,
    tensors: Tensors,
    blueprint: Blueprint,
    source: str,
) -> Selection:
    """The distinct models, each with its adapter, by label and the main one first."""
    placements = [each for each in search.found if not _MOMENTS.search(each.prefix) or each.resembles_ours()]
    if len(placements) > 1:
        # Copies that resemble the run's model come first, so that decoys cannot crowd them out.
        placements.sort(
            key=lambda each: (
                not each.resembles_ours(),
                -len(each.matrices),
                bool(_AVERAGED.search(each.prefix)),
            )
        )
    candidates = _with_adapters(placements, adapters, search, blueprint)
    if not candidates:
        raise InputError(_why_none(search, tensors, blueprint))
    chosen, errors = Selection(), []
    for assembly, adapter in candidates:
        if len(chosen.states) == MAX_STATES:
            chosen.notes.append(f"left out further copies: only {MAX_STATES} are read")
            break
        label, state = _label(assembly, adapter, chosen), SuspectState(assembly, source)
        try:
            with explained(source):
                changes = adapter.read(config, blueprint) if adapter else {}
            if len(candidates) > 1:  # a damaged decoy must not stop the real copy from being scored later
                for name in state:
                    state[name]
        except InputError as error:
            errors.append(error)
            cause = str(error).partition(f"{source}: ")[2].rstrip(".")
            chosen.notes.append(f"left out the copy under {label}: {cause}")
            continue
        if not any(_is_within(state, changes, chosen.states[k], chosen.adapters[k]) for k in chosen.states):
            chosen.states[label], chosen.adapters[label] = state, changes
            chosen.notes += _notes_on(assembly, adapter, f" in {label}" * (len(candidates) > 1))
    if not chosen.states:
        raise errors[0]
    used = {name for assembly, _ in candidates for name in assembly.sources}
    if spare := [name for name, t in tensors.items() if t.ndim > 1 and name not in used and "weight" in name]:
        chosen.notes.append(f"ignored weights that have no place in the run's model: {listed(spare, 4)}")
    return chosen


def _with_adapters(
    placements: list[Assembly], adapters: list[SavedAdapter], search: Search, blueprint: Blueprint
) -> list[tuple[Assembly, SavedAdapter | None]]:
    """Each copy once for each of its adapters, since a file does not say which was in use."""
    candidates: list[tuple[Assembly, SavedAdapter | None]] = []
    for assembly in placements:
        own = [adapter for adapter in adapters if adapter.prefix == assembly.prefix]
        candidates += [(assembly, adapter) for adapter in own] or [(assembly, None)]
    for adapter in adapters:
        if not any(adapter.prefix == assembly.prefix for assembly in placements):
            # An adapter that fits vouches for a head that was trained and saved with it.
            beside = (each for each in search.doubtful if each.prefix == adapter.prefix and not each.resized)
            candidates.append((next(beside, Assembly(adapter.prefix, blueprint)), adapter))
    return candidates


def _label(assembly: Assembly, adapter: SavedAdapter | None, chosen: Selection) -> str:
    label = assembly.prefix or "model"
    if label in chosen.states and adapter:
        label = f"{label} ({adapter.name})"
    return f"{label} ({len(chosen.states) + 1})" if label in chosen.states else label


def _is_within(
    state: SuspectState, changes: dict[str, LowRank], other: SuspectState, other_changes: dict[str, LowRank]
) -> bool:
    """Whether a copy only repeats another, or a part of it."""
    return all(
        name in other_changes and all(map(torch.equal, change, other_changes[name]))
        for name, change in changes.items()
    ) and all(name in other and torch.equal(state[name], other[name]) for name in state)


def _notes_on(assembly: Assembly, adapter: SavedAdapter | None, where: str) -> list[str]:
    blueprint = assembly.blueprint
    own = blueprint.own_names
    notes = [f"removed the prefix {assembly.prefix}."] if assembly.prefix else []
    dtypes = {tensor.dtype for name, tensor in assembly.tensors.items() if name in blueprint.required}
    if others := sorted(str(dtype).removeprefix("torch.") for dtype in dtypes - {torch.float32}):
        notes.append(f"converted from {listed(others)}")
    if assembly.resized:
        notes.append(
            f"kept widths that differ from the run's: {listed(map(own.__getitem__, assembly.resized), 4)}"
        )
    notes += assembly.notes
    if adapter:
        notes += [f"read low-rank adapters on {len(adapter.factors)} of the model's layers", *adapter.notes]
    if left_out := [
        f"{own[name]} ({why})" for name, why in assembly.left_out.items() if name in blueprint.required
    ]:
        notes.append(f"left out{where}, and not scored: {listed(left_out, _NAMED_IN_NOTE)}")
    absent = [name for name in assembly.missing if name not in assembly.left_out]
    if adapter and 2 * len(assembly.matrices) <= len(blueprint.matrices) and absent:
        return [*notes, "the base model's weights are not in the file"]
    if matrices := [own[name] for name in absent if name in blueprint.matrices]:
        count = f"{len(matrices)} of the model's {len(blueprint.matrices)} weight layers"
        notes.append(f"missing{where}, and not scored, are {count}: {listed(matrices, _NAMED_IN_NOTE)}")
    if vectors := [own[name] for name in absent if name not in blueprint.matrices]:
        notes.append(f"biases, normalisation or constants that are missing{where}: {listed(vectors, 4)}")
    if assembly.undecided and matrices:
        notes.append(f"could not tell which layers these are: {listed(assembly.undecided, 4)}")
    return notes


def _why_none(search: Search, tensors: Tensors, blueprint: Blueprint) -> str:
    if not tensors:
        return "it holds no tensors, so it is not a model."
    if search.found:
        return "it holds an optimiser's state or gradients, not a model."
    for attempt in search.doubtful:
        unscaled = [name for name in attempt.left_out if attempt.left_out[name].startswith("integers")]
        if unscaled and not attempt.matrices:
            return f"{listed(unscaled, 4)} hold integers, and it has no scales to turn them into weights."
    theirs = [f"{name} {tensor.shape}" for name, tensor in tensors.items() if tensor.ndim > 1]
    ours = [f"{blueprint.own_names[name]} {blueprint.required[name].shape}" for name in blueprint.matrices]
    return (
        f"it is a different architecture, or not a model. The run's model has {listed(ours, 3)}; "
        f"the file has {listed(theirs, 3) or 'no weight matrices'}. "
        "A model of another architecture can be traced only through its predictions."
    )
