"""Put paired layers together into a model, or into as much of one as they make."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedwitness.phrases import listed
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import (
    Layer,
    alone,
    dotted,
    outline,
    quantiles,
    relative_gap,
    value_distance,
)
from fedwitness.verification.loading.pairing import Pairs
from fedwitness.verification.loading.stored import Stored, Tensors

BATCH_NORM_EPS = 1e-5  # torch's default; a state_dict does not record it
_CLEARLY_NEARER = 2  # times: a BatchNorm counts as fused unless the values plainly say that it is not


@dataclass(eq=False)
class Assembly:
    """One attempt to read the run's model out of the file's tensors under `prefix`."""

    prefix: str
    blueprint: Blueprint
    pairs: Pairs = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)  # by the blueprint's names
    sources: set[str] = field(default_factory=set)  # the file's names for them, and for those left out
    left_out: dict[str, str] = field(default_factory=dict)  # why a tensor that the file has was not taken
    notes: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # the file's layers that might be the missing ones

    @property
    def missing(self) -> list[str]:
        """The required tensors that were not placed."""
        return [name for name in self.blueprint.required if name not in self.tensors]

    @property
    def matrices(self) -> list[str]:
        """The run's matrices that were placed."""
        return [name for name in self.blueprint.matrices if name in self.tensors]

    @property
    def resized(self) -> list[str]:
        """The required tensors whose shape is not the run's."""
        ours = self.blueprint.required
        return [
            name for name in ours if name in self.tensors and self.tensors[name].shape != ours[name].shape
        ]

    @property
    def size(self) -> tuple[int, int, int]:
        """A key that ranks attempts: the matrices placed, those of the run's own shape, and all tensors."""
        return len(self.matrices), len(set(self.matrices) - set(self.resized)), len(self.tensors)

    def resembles_ours(self) -> bool:
        """Whether any matrix has values like the run's. Reads tensors until it finds one."""
        return any(
            value_distance(self.blueprint.matrices[name], alone(name, self.tensors[name])) < math.inf
            for name in sorted(self.matrices, key=lambda name: self.tensors[name].size)
        )

    def leave_out(self, name: str, reason: str) -> None:
        """Drop a tensor. A weight takes its bias with it."""
        self.left_out[name] = reason
        self.tensors.pop(name, None)
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight":
            self.tensors.pop(dotted(layer, "bias"), None)


def assemble(prefix: str, pairs: Pairs, blueprint: Blueprint, *, may_be_fused: bool = True) -> Assembly:
    """Put the paired layers' tensors under the run's names, and leave out those that cannot fit."""
    assembly = Assembly(prefix, blueprint, pairs)
    for ours, theirs in pairs.items():
        for leaf, tensor in theirs.tensors.items():
            if (name := dotted(ours.name, leaf)) in blueprint.tensors:
                assembly.tensors[name] = tensor
                assembly.sources.add(dotted(theirs.name, leaf))
    for name, tensor in list(assembly.tensors.items()):
        if reason := _misfit(name, tensor, blueprint.tensors[name]):
            assembly.leave_out(name, reason)
    _check_input_widths(assembly)
    for layer in pairs:
        _check_output_widths(assembly, layer)
    fused = [
        norm.name
        for norm, feeder in blueprint.feeders.items()
        if feeder in pairs and (may_be_fused or norm in pairs) and _undo_fusion(assembly, norm, feeder)
    ]
    if fused:
        assembly.notes.append(f"restored fused BatchNorm layers as identities: {listed(fused, 4)}")
    for name in assembly.missing:
        twin = next((other for other in blueprint.twins.get(name, ()) if other in assembly.tensors), None)
        if twin and name not in assembly.left_out:
            assembly.tensors[name] = assembly.tensors[twin]
            assembly.notes.append("restored tied weights that were stored once")
    return assembly


def _misfit(name: str, tensor: Stored, ours: Stored) -> str | None:
    if not ours.dtype.is_floating_point:
        return None if tensor.size == ours.size else "another size"
    is_conv1d = ours.ndim == 3 and name.rpartition(".")[2] == "weight"
    if outline(tensor) != outline(ours) or (is_conv1d and tensor.shape[2] != ours.shape[2]):
        return "another kind of layer"
    return None if tensor.dtype.is_floating_point else "integers with no scale"


def _check_input_widths(assembly: Assembly) -> None:
    """Leave out a layer whose input width alone has changed: adding or removing units changes two."""
    ours, theirs = assembly.blueprint.required, assembly.tensors
    other_rows = {name for name in assembly.matrices if theirs[name].shape[0] != ours[name].shape[0]}
    for name in assembly.matrices:
        unexplained = name == assembly.blueprint.input_weight or not other_rows - {name}
        if unexplained and theirs[name].shape[1] != ours[name].shape[1]:
            assembly.leave_out(name, "another input width")


def _check_output_widths(assembly: Assembly, layer: Layer) -> None:
    """Check that the layer's vectors have a value for each of its units, however many those are."""
    leaves = ("weight", "bias", "running_mean", "running_var")
    names = [name for leaf in leaves if (name := dotted(layer.name, leaf)) in assembly.tensors]
    ours, theirs = assembly.blueprint.tensors, assembly.tensors
    for name in names[1:]:
        # The units run along a weight's first axis or, in a transposed layer, its second.
        axes = [axis for axis, size in enumerate(ours[names[0]].shape[:2]) if (size,) == ours[name].shape]
        if axes and not any(theirs[name].shape == theirs[names[0]].shape[axis : axis + 1] for axis in axes):
            assembly.leave_out(name, "not as wide as the rest of its layer")


def _undo_fusion(assembly: Assembly, norm: Layer, feeder: Layer) -> bool:
    """Give an absent BatchNorm back as an identity, if the layer before it has taken it in."""
    theirs, tensors = assembly.pairs[feeder], assembly.tensors
    bias, weight = theirs.tensors.get("bias"), tensors.get(dotted(feeder.name, "weight"))
    if bias is None or weight is None or bias.shape != weight.shape[:1]:
        return False
    has_own_bias = "bias" in feeder.tensors
    if norm in assembly.pairs:
        mean_name = dotted(norm.name, "running_mean")
        if not has_own_bias and mean_name in tensors and tensors[mean_name].shape == bias.shape:
            tensors[mean_name] = tensors[mean_name].mapped(lambda mean: mean - bias.values())
            assembly.sources.add(dotted(theirs.name, "bias"))
        return False
    if has_own_bias and _looks_unfused(theirs, feeder, norm):
        return False
    ones, zeros = Stored.of(torch.ones(bias.shape)), Stored.of(torch.zeros(bias.shape))
    variance = ones.mapped(lambda ones: ones - BATCH_NORM_EPS)
    identity = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": variance}
    if not has_own_bias:
        identity |= {"bias": bias} if "bias" in norm.tensors else {"running_mean": bias.mapped(torch.neg)}
    tensors |= {dotted(norm.name, leaf): identity[leaf] for leaf in norm.tensors if leaf in identity}
    assembly.sources.add(dotted(theirs.name, "bias"))
    return True


def _looks_unfused(theirs: Layer, feeder: Layer, norm: Layer) -> bool:
    """Whether the BatchNorm was simply left out. Where a layer had a bias anyway, only its values tell."""
    weight, bias = feeder.tensors["weight"].values(), feeder.tensors["bias"].values()
    statistics = {leaf: tensor.values() for leaf, tensor in norm.tensors.items()}
    scale = statistics.get("weight", 1) / (statistics["running_var"] + BATCH_NORM_EPS).sqrt()
    fused_bias = (bias - statistics["running_mean"]) * scale + statistics.get("bias", 0)

    def profile(weight: Tensor, bias: Tensor) -> Tensor:
        return torch.stack([quantiles(weight.flatten(1).norm(dim=1)), quantiles(bias)])

    seen = profile(theirs.tensors["weight"].values(), theirs.tensors["bias"].values())
    fused = profile(weight.flatten(1) * scale[:, None], fused_bias)
    return _CLEARLY_NEARER * relative_gap(seen, profile(weight, bias)) < relative_gap(seen, fused)
