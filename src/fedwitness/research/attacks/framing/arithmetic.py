"""Sums of whole states."""

from collections.abc import Sequence

import torch

from fedwitness.tensors import State


def averaged(states: Sequence[State]) -> State:
    """The mean of the states. Integer tensors are the first one's."""
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if first.is_floating_point() else first
        for name, first in states[0].items()
    }


def plus(state: State, change: State) -> State:
    """The state with the change added, which may lack tensors."""
    return state | {name: state[name] + tensor for name, tensor in change.items()}


def minus(first: State, second: State) -> State:
    """The difference of two states' real tensors."""
    return {name: tensor - second[name] for name, tensor in first.items() if tensor.is_floating_point()}


def scaled(state: State, factor: float) -> State:
    """The state with every tensor multiplied by `factor`."""
    return {name: tensor * factor for name, tensor in state.items()}
