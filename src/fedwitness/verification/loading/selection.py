"""Choose which of the copies in a file to trace, or explain why there is none."""

import math
import re

import torch

from fedwitness.errors import InputError
from fedwitness.tensors import State
from fedwitness.verification.loading.assembly import Copy, finished_state
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import Layer, dotted, value_distance
from fedwitness.verification.loading.tree import listed

MAX_STATES = 4
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_MOMENTS = re.compile(
    r"(?<![a-z])(optim\w*|opt|exp_avg|moment\w*|velocity|grad\w*|variates?|[mv]|[mn]u)(?![a-z])",
    re.IGNORECASE,
)


def select_states(
    copies: list[Copy], tensors: State, blueprint: Blueprint
) -> tuple[dict[str, State], list[str]]:
    """The whole, distinct models by label, the main one first, and notes on how they were read."""
    whole = [copy for copy in copies if not copy.missing and _takes_our_input(copy, blueprint)]
    likeness = {id(copy): _likeness(copy, blueprint) for copy in whole}
    whole = [copy for copy in whole if likeness[id(copy)] or not _MOMENTS.search(copy.prefix)]
    if not whole:
        raise InputError(_why_none(copies, tensors, blueprint))
    # Copies that resemble the run's model come first, so that decoys cannot crowd them out.
    whole.sort(key=lambda copy: (not likeness[id(copy)], bool(_AVERAGED.search(copy.prefix))))
    states: dict[str, State] = {}
    notes: list[str] = []
    errors = []
    for copy in whole:
        label = copy.prefix or "model"
        label += " (2)" * (label in states)
        if len(states) == MAX_STATES:
            notes.append(f"left out further copies: only {MAX_STATES} are read")
            break
        try:
            state = finished_state(copy, blueprint)
        except InputError as error:
            errors.append(error)
            notes.append(f"left out the copy under {label}: {error}".rstrip("."))
            continue
        if not any(all(torch.equal(state[name], other[name]) for name in state) for other in states.values()):
            states[label] = state
            notes += _notes_on(copy, blueprint)
    if not states:
        raise errors[0]
    used = {name for copy in whole for name in copy.sources}
    if spare := [name for name, t in tensors.items() if t.ndim > 1 and name not in used and "weight" in name]:
        notes.append(f"ignored weights that are no part of a whole copy: {listed(spare, 4)}")
    return states, notes


def _takes_our_input(copy: Copy, blueprint: Blueprint) -> bool:
    """Any width may change but the input's. This keeps part of another network from passing for ours."""
    layer = blueprint.input_layer
    weight = copy.tensors.get(dotted(layer.name, "weight")) if layer else None
    return layer is None or weight is None or weight.shape[1] == layer.tensors["weight"].shape[1]


def _likeness(copy: Copy, blueprint: Blueprint) -> bool:
    return any(
        value_distance(
            layer, Layer("", {leaf: copy.tensors[dotted(layer.name, leaf)] for leaf in layer.tensors})
        )
        < math.inf
        for layer in blueprint.matrices
    )


def _notes_on(copy: Copy, blueprint: Blueprint) -> list[str]:
    notes = [f"removed the prefix {copy.prefix}."] if copy.prefix else []
    dtypes = {copy.tensors[name].dtype for name in blueprint.required} - {torch.float32}
    if dtypes:
        notes.append(
            f"converted from {listed(sorted(str(dtype).removeprefix('torch.') for dtype in dtypes))}"
        )
    if resized := [
        name for name, ours in blueprint.required.items() if copy.tensors[name].shape != ours.shape
    ]:
        notes.append(f"kept widths that differ from the run's: {listed(resized, 4)}")
    return notes + copy.notes


def _why_none(copies: list[Copy], tensors: State, blueprint: Blueprint) -> str:
    if not tensors:
        return "it holds no tensors, so it is not a model."
    fitting = [copy for copy in copies if _takes_our_input(copy, blueprint)]
    if any(not copy.missing for copy in fitting):
        return "it holds an optimiser's state or gradients, not a model."
    best = min(fitting, key=lambda copy: (len(copy.missing), not copy.undecided), default=None)
    if (
        best is not None
        and best.undecided
        and len(best.undecided) <= len(best.missing) < len(blueprint.required)
    ):
        return (
            f"its tensors were renamed, and neither shapes, order nor values settle which of "
            f"{listed(best.undecided)} stand for the missing {listed(best.missing)}."
        )
    if best is not None and _mostly_ours(best, blueprint):
        count = f"{len(best.missing)} of the model's {len(blueprint.required)} tensors"
        return f"it lacks {count}: {listed(best.missing, 20)}. Part of a model is never scored."
    theirs = [f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items() if tensor.ndim > 1]
    ours = [f"{name} {tuple(tensor.shape)}" for name, tensor in blueprint.required.items() if tensor.ndim > 1]
    return (
        f"it is a different architecture, or not a model. The run's model has {listed(ours, 3)}; "
        f"the file has {listed(theirs, 3) or 'no weight matrices'}. "
        "A model of another architecture can be traced only through its predictions."
    )


def _mostly_ours(copy: Copy, blueprint: Blueprint) -> bool:
    """Whether what was found looks like a part of our model rather than like another model."""
    found = [name for name in blueprint.required if name in copy.tensors]
    same = sum(copy.tensors[name].shape == blueprint.required[name].shape for name in found)
    return 2 * same > len(found) or 4 * len(found) >= 3 * len(blueprint.required)
