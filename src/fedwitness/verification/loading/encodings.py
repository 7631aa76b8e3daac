"""Turn the several tensors that pruning, quantisation or a parametrisation leaves back into one weight."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.tensors import State
from fedwitness.verification.loading.arrays import dequantise

_RENAMES = [
    (re.compile(r"(_packed_params\.)+(0|_packed_weight)$"), "weight"),
    (re.compile(r"(_packed_params\.)+1$"), "bias"),
    (re.compile(r"parametrizations\.(\w+)\.original0$"), r"\1_g"),
    (re.compile(r"parametrizations\.(\w+)\.(original1|0\._v)$"), r"\1_v"),
    (re.compile(r"parametrizations\.(\w+)\.0\._u$"), r"\1_u"),
    (re.compile(r"parametrizations\.(\w+)\.0\.mask$"), r"\1_mask"),
    (re.compile(r"parametrizations\.(\w+)\.original$"), r"\1_orig"),
    (re.compile(r"(weight)\._data$"), r"\1"),
]
_SCALES = ("{name}_scale", "{name}.scale", "{name}._scale", "{name}_scales", "{layer}scale", "{layer}scales")
_OBSERVER = re.compile(r"(^|\.)(activation_post_process\w*|weight_fake_quant)\.")


def _masked(weight: Tensor, mask: Tensor) -> Tensor:
    return weight * mask.expand_as(weight)


def _weight_normed(length: Tensor, direction: Tensor) -> Tensor:
    length = length.expand_as(direction) if length.ndim != direction.ndim and length.ndim else length
    norm = direction.square().sum_to_size(length.shape).sqrt()
    return direction * (length / norm)


def _spectrally_normed(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return weight / torch.dot(left, torch.mv(weight.flatten(1), right))


class _Recipe(NamedTuple):
    suffixes: tuple[str, ...]
    combine: Callable[..., Tensor]
    note: str


_RECIPES = (
    _Recipe(("_orig", "_mask"), _masked, "applied prune masks"),
    _Recipe(("", "_mask"), _masked, "applied prune masks"),
    _Recipe(("_g", "_v"), _weight_normed, "undid weight normalisation"),
    _Recipe(("_orig", "_u", "_v"), _spectrally_normed, "undid spectral normalisation"),
)


def plain_weights(tensors: State, template: Mapping[str, Tensor]) -> tuple[State, list[str]]:
    """The tensors with each encoded weight decoded in its place, and notes on what was undone.

    An encoding that the run's own model uses is left as it is.
    """
    own_leaves = {name.rpartition(".")[2] for name in template}
    tensors = {
        _renamed(name, own_leaves): tensor for name, tensor in tensors.items() if not _OBSERVER.search(name)
    }
    notes: list[str] = []
    tensors = _dequantised(tensors, notes)
    for recipe in _RECIPES:
        tensors = _combined(tensors, recipe, own_leaves, notes)
    return tensors, notes


def _renamed(name: str, own_leaves: set[str]) -> str:
    if name.rpartition(".")[2] not in own_leaves:
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
    return name


def _first_present(names: Iterable[str], tensors: State) -> str | None:
    return next((name for name in names if name in tensors), None)


def _dequantised(tensors: State, notes: list[str]) -> State:
    result = dict(tensors)
    for name, tensor in tensors.items():
        narrow = tensor.dtype.itemsize == 1 or tensor.dtype in (torch.int16, torch.int32)
        if not narrow or tensor.dtype == torch.bool or name.endswith(("zero_point", "zero_points", "_mask")):
            continue
        layer, dot, leaf = name.rpartition(".")
        patterns = _SCALES if leaf == "weight" else _SCALES[:4]
        scale = _first_present(
            (pattern.format(name=name, layer=layer + dot) for pattern in patterns), tensors
        )
        if scale is None:
            continue
        stem = scale[: scale.rindex("scale")]
        zero_point = _first_present((stem + end for end in ("zero_point", "zero_points", "zp")), tensors)
        result[name] = dequantise(tensor, tensors[scale], tensors[zero_point] if zero_point else None)
        for used in (scale, zero_point or scale):
            result.pop(used, None)
        notes.append("applied float8 scales" if tensor.is_floating_point() else "dequantised integer weights")
    return result


def _combined(tensors: State, recipe: _Recipe, own_leaves: set[str], notes: list[str]) -> State:
    first, *others = recipe.suffixes
    result: State = {}
    used: set[str] = set()
    for name, tensor in tensors.items():
        base = name.removesuffix(first)
        parts = [base + suffix for suffix in others]
        if (
            name.endswith(first)
            and all(part in tensors for part in parts)
            and parts[0].rpartition(".")[2] not in own_leaves
        ):
            try:
                result[base] = recipe.combine(tensor.float(), *(tensors[part].float() for part in parts))
            except (RuntimeError, IndexError):
                raise InputError(f"{name} does not fit {' and '.join(parts)}.") from None
            used.update(parts)
            notes.append(recipe.note)
        else:
            result.setdefault(name, tensor)
    return {name: tensor for name, tensor in result.items() if name not in used}
