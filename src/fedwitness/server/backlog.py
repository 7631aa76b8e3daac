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
    """Keeps updates on the disk until the round's end."""

    def __init__(self, folder: Path) -> None:
        self._file = nameless_file(self, folder, IN_MEMORY_BYTES)
        self._updates: list[Update] = []  # with the shapes and dtypes of their tensors, but no values

    def put(self, update: Update) -> None:
        parts = update.parameters, update.buffers
        for tensor in (each for part in parts for each in part.values()):
            self._file.write(_octets(tensor.contiguous()))
        last = [self._updates[-1].parameters, self._updates[-1].buffers] if self._updates else [{}, {}]
        parameters, buffers = (
            like if list(like) == list(part) else {name: t.to("meta") for name, t in part.items()}
            for part, like in zip(parts, last, strict=True)
        )
        self._updates.append(replace(update, parameters=parameters, buffers=buffers))

    def drain(self) -> Iterator[Update]:
        """Yield each waiting update once."""
        with self._file:
            self._file.seek(0)
            for each in self._updates:
                yield replace(each, parameters=self._read(each.parameters), buffers=self._read(each.buffers))

    def _read(self, like: State) -> State:
        state = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in like.items()}
        for tensor in state.values():
            self._file.readinto(_octets(tensor))
        return state


def _octets(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
