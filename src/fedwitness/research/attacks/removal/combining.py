"""Attacks on several copies: those of a coalition, or one client's from many rounds, oldest first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedwitness.research.attacks.removal.leaker import Outline
from fedwitness.tensors import State


def mean(outline: Outline, copies: Sequence[State]) -> State:
    return _merge(copies, lambda values: values.mean(0))


def median(outline: Outline, copies: Sequence[State]) -> State:
    middle = [(len(copies) - 1) // 2, len(copies) // 2]
    return _merge(copies, lambda values: values.sort(0).values[middle].mean(0))


def mix_weights(outline: Outline, copies: Sequence[State]) -> State:
    """Each value comes from a copy chosen at random."""
    generator = outline.generator()

    def pick(values: Tensor) -> Tensor:
        return values.gather(0, torch.randint(len(copies), (1, *values.shape[1:]), generator=generator))[0]

    return _merge(copies, pick)


def mix_layers(outline: Outline, copies: Sequence[State]) -> State:
    """The copies take turns to give a whole layer. With more copies than layers, the last give nothing."""
    layers = dict.fromkeys(name.rpartition(".")[0] for name in outline.matrices)
    donors = {layer: copies[turn % len(copies)] for turn, layer in enumerate(layers)}
    return {name: donors.get(name.rpartition(".")[0], copies[0])[name] for name in copies[0]}


def difference(outline: Outline, copies: Sequence[State], factor: float) -> State:
    """Add to the newest copy a multiple of its difference from the mean of the others."""
    return _shifted(outline, copies[-1], copies[-1], mean(outline, copies[:-1]), factor)


def subtract_start(outline: Outline, copies: Sequence[State]) -> State:
    """Take the first copy minus the public starting model to be the mark, and subtract it from the newest.

    `copies` are the starting model, the copy of round 1 and the newest copy.
    """
    return _shifted(outline, copies[-1], copies[1], copies[0], -1.0)


def _shifted(outline: Outline, state: State, plus: State, minus: State, factor: float) -> State:
    return state | {name: state[name] + factor * (plus[name] - minus[name]) for name in outline.parameters}


def _merge(copies: Sequence[State], combine: Callable[[Tensor], Tensor]) -> State:
    return {
        name: combine(torch.stack([copy[name] for copy in copies])) if last.is_floating_point() else last
        for name, last in copies[-1].items()
    }
