"""Tensors that wait on the disk."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fedwitness.files import nameless_file
from fedwitness.tensors import State


class Place(NamedTuple):
    """Where a state lies on a shelf."""

    start: int
    like: State  # its shapes and dtypes, without values


class Shelf:
    """Keeps states in one scratch file. Values go straight between a tensor and the file, with no copy."""

    def __init__(self, folder: Path, in_memory: int = 1) -> None:
        self._file = nameless_file(self, folder, in_memory)
        self._likes: dict[tuple[str, ...], State] = {}  # a round's states are alike, and may be thousands

    def put(self, state: State) -> Place:
        """Store a state. Those with the same names must have the same shapes and dtypes."""
        if (names := tuple(state)) not in self._likes:
            self._likes[names] = {name: tensor.to("meta") for name, tensor in state.items()}
        start = self._file.seek(0, 2)
        for tensor in state.values():
            self._file.write(_octets(tensor.contiguous()))
        return Place(start, self._likes[names])

    def get(self, place: Place) -> State:
        self._file.seek(place.start)
        state = {name: torch.empty(like.shape, dtype=like.dtype) for name, like in place.like.items()}
        for tensor in state.values():
            self._file.readinto(_octets(tensor))
        return state


def _octets(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
