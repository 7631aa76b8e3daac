"""Tensors that wait on the disk."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from fedwitness.files import nameless_file
from fedwitness.tensors import LazyState

Layout = dict[str, tuple[int, torch.Size, torch.dtype]]  # each tensor's offset in its state, and its form


class Shelf:
    """Keeps states in one scratch file. Values go straight between a tensor and the file, with no copy."""

    def __init__(self, folder: Path, in_memory: int = 1) -> None:
        self._file = nameless_file(self, folder, in_memory)
        self._layouts: dict[tuple[str, ...], Layout] = {}  # a round's states are alike, and may be thousands

    def put(self, state: Mapping[str, Tensor]) -> LazyState:
        """Store a state, and give it back as read from here. Those of the same names must have one form."""
        if (names := tuple(state)) not in self._layouts:
            offsets = accumulate((tensor.nbytes for tensor in state.values()), initial=0)
            self._layouts[names] = {name: (next(offsets), t.shape, t.dtype) for name, t in state.items()}
        start, layout = self._file.seek(0, 2), self._layouts[names]
        for tensor in state.values():
            self._file.write(_octets(tensor.contiguous()))
        return LazyState(layout, partial(self._read, start, layout))

    def _read(self, start: int, layout: Layout, name: str) -> Tensor:
        offset, shape, dtype = layout[name]
        self._file.seek(start + offset)
        self._file.readinto(_octets(tensor := torch.empty(shape, dtype=dtype)))
        return tensor


def _octets(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
