"""Attacks on several copies: those of a coalition, or one client's from many rounds, oldest first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State


def mean(leaker: Leaker, copies: Sequence[State]) -> State:
    return _merge(copies, lambda values: values.mean(0))


def median(leaker: Leaker, copies: Sequence[State]) -> State:
    middle = [(len(copies) - 1) // 2, len(copies) // 2]
    return _merge(copies, lambda values: values.sort(0).values[middle].mean(0))


def mix_weights(leaker: Leaker, copies: Sequence[State]) -> State:
    """Each value comes from a copy chosen at random."""
    generator = leaker.generator()

    def pick(values: Tensor) -> Tensor:
        return values.gather(0, torch.randint(len(copies), (1, *values.shape[1:]), generator=generator))[0]

    return _merge(copies, pick)


def mix_layers(leaker: Leaker, copies: Sequence[State]) -> State:
    """The copies take turns to give a whole layer. With more copies than layers, the last give nothing."""
    donors = {layer: copies[turn % len(copies)] for turn, layer in enumerate(leaker.layers)}
    return {name: donors.get(name.rpartition(".")[0], copies[0])[name] for name in copies[0]}


def difference(leaker: Leaker, copies: Sequence[State], factor: float) -> State:
    """Add to the newest copy a multiple of its difference from the mean of the others."""
    return _shifted(leaker, copies[-1], copies[-1], mean(leaker, copies[:-1]), factor)


def subtract_start(leaker: Leaker, copies: Sequence[State]) -> State:
    """Take the first copy minus the public starting model to be the mark, and subtract it from the newest.

    `copies` are the starting model, the copy of round 1 and the newest copy.
    """
    return _shifted(leaker, copies[-1], copies[1], copies[0], -1.0)


def _shifted(leaker: Leaker, state: State, plus: State, minus: State, factor: float) -> State:
    names = [name for name, _ in leaker.model.named_parameters(remove_duplicate=False)]
    return state | {name: state[name] + factor * (plus[name] - minus[name]) for name in names}


def _merge(copies: Sequence[State], combine: Callable[[Tensor], Tensor]) -> State:
    return {
        name: combine(torch.stack([copy[name] for copy in copies])) if last.is_floating_point() else last
        for name, last in copies[-1].items()
    }
