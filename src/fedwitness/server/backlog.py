"""Updates whose clip or weight is known only when the round ends. They wait on the disk."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from fedwitness.files import nameless_file
from fedwitness.server.rules.base import Update
from fedwitness.tensors import State

IN_MEMORY_BYTES = 8 << 20  # a small model's round never touches the disk


class Backlog:
    def __init__(self, folder: Path) -> None:
        self._file = nameless_file(self, folder, IN_MEMORY_BYTES)
        self._updates: list[Update] = []
        self._like: list[State] = []  # shapes and dtypes, which all of a round's updates share

    def put(self, update: Update) -> None:
        parts = update.parameters, update.buffers
        self._like = self._like or [{name: t.to("meta") for name, t in part.items()} for part in parts]
        for part, like in zip(parts, self._like, strict=True):
            for name in like:
                self._file.write(_octets(part[name].contiguous()))
        self._updates.append(replace(update, parameters={}, buffers={}))

    def drain(self) -> Iterator[Update]:
        """Each update in turn, once."""
        with self._file:
            self._file.seek(0)
            for update in self._updates:
                parameters, buffers = map(self._read, self._like)
                yield replace(update, parameters=parameters, buffers=buffers)

    def _read(self, like: State) -> State:
        state = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in like.items()}
        for tensor in state.values():
            self._file.readinto(_octets(tensor))
        return state


def _octets(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
