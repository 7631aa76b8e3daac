"""Choose which of the copies in a file to trace, or explain why there is none."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from fedwitness.errors import InputError
from fedwitness.models.adapters import merged_name
from fedwitness.phrases import listed
from fedwitness.verification.loading.adapter_config import AdapterConfig
from fedwitness.verification.loading.encodings import plain_weights
from fedwitness.verification.loading.finding.adapters import AdapterSearch
from fedwitness.verification.loading.finding.flat import unflattened
from fedwitness.verification.loading.finding.lines import Effort
from fedwitness.verification.loading.finding.models import Model, find_models
from fedwitness.verification.loading.finding.names import namesakes
from fedwitness.verification.loading.finding.template import LowRank, Template, is_matrix
from fedwitness.verification.loading.finding.whole import likenesses
from fedwitness.verification.loading.state import SuspectState, explained
from fedwitness.verification.loading.stored import Tensors

MAX_STATES = 4  # a model, its average, a teacher and a best-so-far; each one more takes a whole search
_NAMED_IN_NOTE = 20  # missing tensors: all those of a new head, without a page for a missing shard
# Cosines of lines that one file may cost: some seconds' worth, and more for each value of the run's model.
_EFFORT, _EFFORT_PER_VALUE = 1_500_000_000, 10


@dataclass
class Selection:
    """The models to trace and their adapters, by label, and notes."""

    states: dict[str, SuspectState] = field(default_factory=dict)
    adapters: dict[str, dict[str, LowRank]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def select(
    tensors: Tensors, template: Template, config_for: Callable[[int], AdapterConfig], source: str
) -> Selection:
    """The distinct models among the tensors, each with its adapter, by label and the main one first.

    The choice follows from these arguments alone, none of which holds a key or a code. `config_for` gives
    the file's word on the scale of so many adapters.
    """
    tensors, notes = plain_weights(_unwrapped(tensors, template), template.tensors)
    effort = Effort(_EFFORT + _EFFORT_PER_VALUE * sum(tensor.size for tensor in template.floats.values()))
    tensors = unflattened(template, tensors, replace(effort))
    real = {name: tensor for name, tensor in tensors.items() if tensor.dtype.is_floating_point}
    alike = likenesses(template.matrices, real, replace(effort))
    named = (pair for each in namesakes(template, tensors).values() for pair in each.items())
    weights = {other for name, other in named if tensors[other].size == template.tensors[name].size}
    weights |= {other for each in alike.values() for other in each}
    search = AdapterSearch(template, {n: t for n, t in tensors.items() if n not in weights}, effort)
    adapters = list(itertools.islice(search.sets(), MAX_STATES))
    rest = {name: tensor for name, tensor in tensors.items() if name not in search.sources}
    models = list(find_models(template, rest, alike, effort, has_adapters=bool(adapters)))
    if not models:
        raise InputError(_why_none(tensors, template))
    config = config_for(sum(map(len, adapters))) if adapters else AdapterConfig()
    chosen, errors, count = Selection(notes=notes), [], max(len(models), len(adapters))
    for at in range(count):  # a file does not say which adapter was in use
        if len(chosen.states) == MAX_STATES:
            chosen.notes.append(f"left out further copies: only {MAX_STATES} are read")
            break
        model, pairs = (
            models[min(at, len(models) - 1)],
            adapters[min(at, len(adapters) - 1)] if adapters else [],
        )
        label, state = model.prefix or "model", SuspectState(template, model.tensors, source)
        label = f"{label} ({len(chosen.states) + 1})" if label in chosen.states else label
        try:
            with explained(source):
                changes = {template.own_names[pair.weight]: search.read(pair, config) for pair in pairs}
            for name in state if count > 1 else ():  # a damaged decoy must not stop the real copy's score
                state[name]
        except InputError as error:
            errors.append(error)
            cause = str(error).partition(f"{source}: ")[2].rstrip(".")
            chosen.notes.append(f"left out the copy under {label}: {cause}")
            continue
        if not any(_is_within(state, changes, chosen.states[k], chosen.adapters[k]) for k in chosen.states):
            chosen.states[label], chosen.adapters[label] = state, changes
            chosen.notes += _notes_on(template, model, len(pairs), f" in {label}" * (count > 1))
    if not chosen.states:
        raise errors[0]
    used = {name for model in models for name in model.sources}
    if spare := [name for name, t in rest.items() if is_matrix(t) and name not in used and "weight" in name]:
        chosen.notes.append(f"ignored weights that have no place in the run's model: {listed(spare, 4)}")
    if effort.left < 0:
        chosen.notes.append("the file holds too many other tensors to look for fused layers in all of them")
    chosen.notes += config.notes
    return chosen


def _unwrapped(tensors: Tensors, template: Template) -> Tensors:
    """The tensors that have values, with PEFT's wrappers out of the names of all but the adapters."""
    rest: Tensors = {}
    for name, tensor in tensors.items():
        plain = name if name in template.own or "lora_" in name else merged_name(name)
        # Beside its base model, the layer that an adapter brings with it is the one in use.
        if tensor.size and (name in template.own or ".original_module." not in name):
            rest[plain] = tensor if plain != name else rest.get(plain, tensor)
    return rest


def _is_within(
    state: SuspectState, changes: dict[str, LowRank], other: SuspectState, other_changes: dict[str, LowRank]
) -> bool:
    """Whether a copy only repeats another, or a part of it."""
    return all(
        name in other_changes and all(map(torch.equal, change, other_changes[name]))
        for name, change in changes.items()
    ) and all(name in other and torch.equal(state[name], other[name]) for name in state)


def _notes_on(template: Template, model: Model, adapted: int, where: str) -> list[str]:
    own, missing = template.own_names, [name for name in template.floats if name not in model.tensors]
    floats = {name: tensor for name, tensor in model.tensors.items() if name in template.floats}
    notes = [f"removed the prefix {model.prefix}."] if model.prefix else []
    if others := {str(t.dtype).removeprefix("torch.") for t in floats.values()} - {"float32"}:
        notes.append(f"converted from {listed(sorted(others))}")
    if resized := [own[name] for name, t in floats.items() if t.shape != template.floats[name].shape]:
        notes.append(f"kept widths that differ from the run's: {listed(resized, 4)}")
    notes += model.notes
    matrices = [own[name] for name in missing if name in template.matrices]
    if adapted:
        notes.append(f"read low-rank adapters on {adapted} of the model's layers")
        if 2 * len(matrices) >= len(template.matrices):
            return [*notes, "the base model's weights are not in the file"]
    if matrices:
        count = f"{len(matrices)} of the model's {len(template.matrices)} weight layers"
        notes.append(f"missing{where}, and not scored, are {count}: {listed(matrices, _NAMED_IN_NOTE)}")
    if vectors := [own[name] for name in missing if name not in template.matrices]:
        notes.append(f"biases, normalisation or constants that are missing{where}: {listed(vectors, 4)}")
    return notes


def _why_none(tensors: Tensors, template: Template) -> str:
    if not tensors:
        return "it holds no tensors, so it is not a model."
    matrices = {name: tensor for name, tensor in tensors.items() if is_matrix(tensor)}
    if matrices and not any(tensor.dtype.is_floating_point for tensor in matrices.values()):
        return f"{listed(matrices, 4)} hold integers, and it has no scales to turn them into weights."
    theirs = [f"{name} {tensor.shape}" for name, tensor in matrices.items()]
    ours = [f"{template.own_names[name]} {tensor.shape}" for name, tensor in template.matrices.items()]
    return (
        f"it is a different architecture, or an adapter for a different architecture, or not a model. "
        f"The run's model has {listed(ours, 3)}; the file has {listed(theirs, 3) or 'no weight matrices'}. "
        "A model of another architecture can be traced only through its predictions."
    )
