"""Attacks that throw away, or drown, the detail of every layer's weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedwitness.research.attacks.removal.leaker import Outline
from fedwitness.tensors import State


def prune(outline: Outline, state: State, share: float) -> State:
    """Zero the smallest weights of the whole model."""
    sizes = torch.cat([state[name].abs().flatten() for name in outline.matrices])
    floor = _smallest(sizes, share)
    return _each_weight(outline, state, lambda weight: weight * (weight.abs() > floor))


def prune_layers(outline: Outline, state: State, share: float) -> State:
    """Zero the smallest weights of each layer."""
    return _each_weight(outline, state, lambda weight: pruned(weight, share))


def relative_noise(outline: Outline, state: State, level: float) -> State:
    """DUW's perturbation: each parameter gets Gaussian noise in proportion to itself."""
    generator = outline.generator()
    return state | {
        name: state[name] * (1 + level * torch.randn(state[name].shape, generator=generator))
        for name in outline.parameters
    }


def additive_noise(outline: Outline, state: State, level: float) -> State:
    """Gaussian noise in proportion to each layer's spread."""
    generator = outline.generator()
    return _each_weight(outline, state, lambda weight: noised(weight, level, generator))


def quantise(outline: Outline, state: State, bits: float) -> State:
    """Round to a symmetric grid with one step a layer, which is coarser than one a unit."""
    return _each_weight(outline, state, lambda weight: rounded(weight, int(bits)))


def low_rank(outline: Outline, state: State, share: float) -> State:
    """Keep that share of each layer's singular values. The head keeps a direction for every class."""
    changed = {}
    for name in (name for name in outline.matrices if name != outline.head):
        changed[name] = truncated(state[name], max(1, round(share * min(state[name].flatten(1).shape))))
    return state | changed


def pruned(weight: Tensor, share: float) -> Tensor:
    return weight * (weight.abs() > _smallest(weight.abs(), share))


def noised(weight: Tensor, level: float, generator: torch.Generator | None = None) -> Tensor:
    return weight + level * weight.std() * torch.randn(weight.shape, generator=generator)


def rounded(weight: Tensor, bits: int) -> Tensor:
    step = float(weight.abs().max()) / (2 ** (bits - 1) - 1) or 1.0
    return (weight / step).round() * step


def truncated(weight: Tensor, rank: int) -> Tensor:
    left, values, right = torch.linalg.svd(weight.flatten(1), full_matrices=False)
    return (left[:, :rank] * values[:rank] @ right[:rank]).view(weight.shape)


def _each_weight(outline: Outline, state: State, change: Callable[[Tensor], Tensor]) -> State:
    return state | {name: change(state[name]) for name in outline.matrices}


def _smallest(sizes: Tensor, share: float) -> float:
    count = int(share * sizes.numel())
    return float(sizes.flatten().kthvalue(count).values) if count else 0.0
