"""Turn the several tensors that pruning or a parametrisation leaves back into one weight."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.verification.loading.stored import Stored, Tensors

_WEIGHT_NORM_NAMES = [
    (re.compile(r"parametrizations\.(\w+)\.original0$"), r"\1_g"),
    (re.compile(r"parametrizations\.(\w+)\.original1$"), r"\1_v"),
]
_RENAMES = [
    (re.compile(r"(_packed_params\.)+(0|_packed_weight)$"), "weight"),
    (re.compile(r"(_packed_params\.)+1$"), "bias"),
    (re.compile(r"parametrizations\.(\w+)\.0\.(_u|_v)$"), r"\1\2"),
    (re.compile(r"parametrizations\.(\w+)\.0\.mask$"), r"\1_mask"),
    (re.compile(r"parametrizations\.(\w+)\.original$"), r"\1_orig"),
]
_OBSERVER = re.compile(r"(^|\.)(activation_post_process\w*|weight_fake_quant)\.")


def _masked(weight: Tensor, mask: Tensor) -> Tensor:
    return weight * mask.expand_as(weight)


def _weight_normed(direction: Tensor, length: Tensor) -> Tensor:
    return direction * (length / direction.square().sum_to_size(length.shape).sqrt())


def _spectrally_normed(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows = weight if len(weight) == len(left) else weight.transpose(0, 1)  # a transposed convolution's
    return weight / torch.dot(left, torch.mv(rows.flatten(1), right))


class _Recipe(NamedTuple):
    suffixes: tuple[str, ...]  # the tensor with the first has the weight's shape
    combine: Callable[..., Tensor]
    note: str


_WEIGHT_NORM = _Recipe(("_v", "_g"), _weight_normed, "undid weight normalisation")
_RECIPES = (
    _Recipe(("_orig", "_mask"), _masked, "applied prune masks"),
    _Recipe(("", "_mask"), _masked, "applied prune masks"),
    _WEIGHT_NORM,
    _Recipe(("_orig", "_u", "_v"), _spectrally_normed, "undid spectral normalisation"),
)


class PlainName(NamedTuple):
    """Where one of the template's tensors is found among the plain weights."""

    name: str
    factor: int | None  # under weight normalisation, 0 for the direction and 1 for the length


def plain_template(template: Tensors) -> tuple[Tensors, dict[str, PlainName]]:
    """The template in the form that `plain_weights` gives a suspect, and the way back to its own names."""
    renamed = {name: _substituted(name, _WEIGHT_NORM_NAMES) for name in template}
    plain = _combined({renamed[name]: tensor for name, tensor in template.items()}, _WEIGHT_NORM, (), [])
    way_back = {
        own: PlainName(name, None)
        if name in plain
        else PlainName(name[:-2], _WEIGHT_NORM.suffixes.index(name[-2:]))
        for own, name in renamed.items()
    }
    return plain, way_back


def plain_weights(tensors: Tensors, template: Tensors) -> tuple[Tensors, list[str]]:
    """The tensors with each encoded weight decoded in its place, and notes on what was undone.

    `template` comes from `plain_template`. An encoding that it still uses is left as it is.
    """
    own_leaves = {name.rpartition(".")[2] for name in template}
    tensors = {
        _renamed(name, own_leaves): tensor for name, tensor in tensors.items() if not _OBSERVER.search(name)
    }
    notes: list[str] = []
    for recipe in _RECIPES:
        tensors = _combined(tensors, recipe, own_leaves, notes)
    return tensors, notes


def weight_norm_factor(weight: Stored, factor: int, own_shape: tuple[int, ...]) -> Stored:
    """The direction (0) or length (1) that gives `weight`, for a template whose length has `own_shape`."""
    ones = [size == 1 for size in own_shape]
    shape = tuple(1 if one else size for one, size in zip(ones, weight.shape, strict=False))
    if weight.factors and weight.factors[1].shape == shape:
        return weight.factors[factor]

    def length(values: Tensor) -> Tensor:
        return values.square().sum_to_size(shape).sqrt()

    if factor:
        return weight.mapped(length, shape)
    return weight.mapped(lambda values: values.where(length(values) > 0, 1))  # a zero has no direction


def _substituted(name: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in rules:
        name = pattern.sub(replacement, name)
    return name


def _renamed(name: str, own_leaves: set[str]) -> str:
    name = _substituted(name, _WEIGHT_NORM_NAMES)
    is_own = name.rpartition(".")[2] in own_leaves and "_packed_" not in name
    return name if is_own else _substituted(name, _RENAMES)


def _combined(tensors: Tensors, recipe: _Recipe, own_leaves: Collection[str], notes: list[str]) -> Tensors:
    result: Tensors = {}
    used: set[str] = set()
    for name, tensor in tensors.items():
        base = name.removesuffix(recipe.suffixes[0])
        names = [base + suffix for suffix in recipe.suffixes]
        if (
            name == names[0]
            and all(part in tensors for part in names)
            and not all(part.rpartition(".")[2] in own_leaves for part in names)
            and (recipe is not _WEIGHT_NORM or _is_length_of(tensors[names[1]], tensor))
        ):
            result[base] = _decoded(recipe, {part: tensors[part] for part in names})
            used.update(names[1:])
            notes.append(recipe.note)
        else:
            result.setdefault(name, tensor)
    return {name: tensor for name, tensor in result.items() if name not in used}


def _is_length_of(length: Stored, direction: Stored) -> bool:
    """Tells weight normalisation from two unrelated parameters whose names end in _g and _v."""
    sizes = zip(length.shape, direction.shape, strict=False)
    fits = length.ndim in (0, direction.ndim) and all(size in (1, whole) for size, whole in sizes)
    return fits and sum(size > 1 for size in length.shape) <= 1 and length.size < direction.size


def _decoded(recipe: _Recipe, parts: Tensors) -> Stored:
    (name, first), *others = parts.items()

    def read() -> Tensor:
        values = [part.values() for part in parts.values()]
        try:
            return recipe.combine(*values)
        except (RuntimeError, IndexError, TypeError):
            raise InputError(f"{name} does not fit {' and '.join(other for other, _ in others)}.") from None

    return Stored(first.shape, first.dtype, read, tuple(parts.values()) if recipe is _WEIGHT_NORM else ())
