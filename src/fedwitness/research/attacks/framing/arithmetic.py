"""Sums of whole states."""

from collections.abc import Sequence

import torch

from fedwitness.tensors import State


def averaged(states: Sequence[State]) -> State:
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if first.is_floating_point() else first
        for name, first in states[0].items()
    }


def plus(state: State, change: State) -> State:
    """`change` may lack tensors."""
    return state | {name: state[name] + tensor for name, tensor in change.items()}


def minus(first: State, second: State) -> State:
    return {name: tensor - second[name] for name, tensor in first.items() if tensor.is_floating_point()}


def scaled(state: State, factor: float) -> State:
    return {name: tensor * factor for name, tensor in state.items()}
