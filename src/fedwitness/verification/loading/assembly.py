"""Put paired layers together into a whole state, or say what stands in the way."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.tensors import State
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import Layer, dotted, outline, quantiles, relative_gap
from fedwitness.verification.loading.pairing import Pairs
from fedwitness.verification.loading.tree import listed

BATCH_NORM_EPS = 1e-5  # torch's default; a state_dict does not record it


@dataclass
class Copy:
    """One attempt to read the model out of the tensors under `prefix`."""

    prefix: str
    tensors: State = field(default_factory=dict)  # by the run's names
    sources: set[str] = field(default_factory=set)  # the file's names for them
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # the file's layers that might be the missing ones


def assemble(prefix: str, pairs: Pairs, blueprint: Blueprint) -> Copy:
    copy = Copy(prefix)
    for ours, theirs in pairs.items():
        for leaf, tensor in theirs.tensors.items():
            name = dotted(ours.name, leaf)
            if name in blueprint.tensors and _fits(tensor, blueprint.tensors[name]):
                copy.tensors[name] = tensor
                copy.sources.add(dotted(theirs.name, leaf))
    fused = [
        norm.name
        for norm, feeder in blueprint.feeders.items()
        if feeder in pairs and _undo_fusion(copy, norm, feeder, pairs)
    ]
    if fused:
        copy.notes.append(f"restored fused BatchNorm layers as identities: {listed(fused, 4)}")
    for name in blueprint.required:
        if name not in copy.tensors:
            if twin := next(
                (other for other in blueprint.twins.get(name, ()) if other in copy.tensors), None
            ):
                copy.tensors[name] = copy.tensors[twin]
                copy.notes.append("restored tied weights that were stored once")
            else:
                copy.missing.append(name)
    return copy


def _fits(tensor: Tensor, ours: Tensor) -> bool:
    return outline(tensor) == outline(ours) if ours.is_floating_point() else tensor.numel() == ours.numel()


def _undo_fusion(copy: Copy, norm: Layer, feeder: Layer, pairs: Pairs) -> bool:
    """Give an absent BatchNorm back as an identity, if the layer before it has taken it in."""
    theirs = pairs[feeder]
    bias = theirs.tensors.get("bias")
    if bias is None or bias.ndim != 1 or dotted(feeder.name, "weight") not in copy.tensors:
        return False
    has_own_bias = "bias" in feeder.tensors
    if norm in pairs:
        mean_name = dotted(norm.name, "running_mean")
        if not has_own_bias and mean_name in copy.tensors and copy.tensors[mean_name].shape == bias.shape:
            copy.tensors[mean_name] = copy.tensors[mean_name].float() - bias.float()
            copy.sources.add(dotted(theirs.name, "bias"))
        return False
    if _looks_unfused(theirs, feeder, norm):
        return False
    ones, zeros = torch.ones(len(bias)), torch.zeros(len(bias))
    identity = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones - BATCH_NORM_EPS}
    if not has_own_bias:
        identity |= {"bias": bias} if "bias" in norm.tensors else {"running_mean": -bias.float()}
    copy.tensors |= {dotted(norm.name, leaf): identity[leaf] for leaf in norm.tensors if leaf in identity}
    copy.sources.add(dotted(theirs.name, "bias"))
    return True


def _looks_unfused(theirs: Layer, feeder: Layer, norm: Layer) -> bool:
    """Whether the BatchNorm was simply left out. Where a layer had a bias anyway, only its values tell."""
    if "bias" not in feeder.tensors:
        return False
    weight, bias = feeder.tensors["weight"].float(), feeder.tensors["bias"].float()
    scale = norm.tensors.get("weight", 1) / (norm.tensors["running_var"].float() + BATCH_NORM_EPS).sqrt()
    fused_bias = (bias - norm.tensors["running_mean"]) * scale + norm.tensors.get("bias", 0)

    def profile(weight: Tensor, bias: Tensor) -> Tensor:
        return torch.stack([quantiles(weight.float().flatten(1).norm(dim=1)), quantiles(bias)])

    seen = profile(theirs.tensors["weight"], theirs.tensors["bias"])
    fused = profile(weight.flatten(1) * scale[:, None], fused_bias)
    return 2 * relative_gap(seen, profile(weight, bias)) < relative_gap(seen, fused)


def non_finite(state: Mapping[str, Tensor], template: Mapping[str, Tensor]) -> list[str]:
    """The tensors with NaN or infinity, apart from constants that have them by design, as masks do."""
    return [
        name for name, ours in template.items() if not state[name].isfinite().all() and ours.isfinite().all()
    ]


def finished_state(copy: Copy, blueprint: Blueprint) -> State:
    """The whole copy in the template's order, as finite float32 that shares no memory with the file."""
    state = {}
    for name, ours in blueprint.tensors.items():
        tensor = copy.tensors.get(name, ours)
        if not ours.is_floating_point():  # FedAvg makes counters fractional
            tensor = tensor.double().nan_to_num(0, 0, 0).round().reshape(ours.shape)
        elif not tensor.is_floating_point():
            raise InputError(
                f"{name} holds integers, and the file has no scale that turns them into weights."
            )
        dtype = torch.float32 if ours.is_floating_point() else ours.dtype
        state[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if broken := non_finite(state, blueprint.required):
        raise InputError(f"it has non-finite values (NaN or infinity) in {listed(broken)}.")
    for layer in blueprint.layers:
        _check_widths(layer, state)
    return state


def _check_widths(layer: Layer, state: State) -> None:
    """Widths may differ from the run's, but the tensors of one layer must agree with each other."""
    per_unit = [leaf for leaf in ("weight", "bias", "running_mean", "running_var") if leaf in layer.tensors]
    names = [dotted(layer.name, leaf) for leaf in per_unit]
    agree_in_ours = len({layer.tensors[leaf].shape[:1] for leaf in per_unit}) == 1
    if agree_in_ours and len({state[name].shape[:1] for name in names}) > 1:
        shapes = ", ".join(f"{name} {tuple(state[name].shape)}" for name in names)
        raise InputError(f"the tensors of one layer disagree about its width: {shapes}.")
