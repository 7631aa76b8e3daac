"""The copies that are out. Each is needed again with its reply, and all but a few wait on the disk."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import safetensors.torch

from fedwitness.evidence.recording import serialised
from fedwitness.files import nameless_file
from fedwitness.tensors import State, size_in_bytes

IN_MEMORY_BYTES = 256 << 20  # all the copies of a small model, and little beside a large one


class _OnDisk(NamedTuple):
    start: int
    size: int
    reference: State  # for the tensors that the mark left alone


class HeldCopies:
    """Keeps each copy that is out until its reply arrives."""

    def __init__(self, folder: Path) -> None:
        self._file, self._copies = nameless_file(self, folder), dict[str, State | _OnDisk]()
        self._in_memory = 0

    @property
    def clients(self) -> Collection[str]:
        return self._copies.keys()

    def put(self, client: str, copy: State, reference: State) -> None:
        if self._in_memory + size_in_bytes(copy) <= IN_MEMORY_BYTES:
            self._copies[client] = copy
            self._in_memory += size_in_bytes(copy)
            return
        marked = serialised({name: each for name, each in copy.items() if each is not reference[name]})
        self._copies[client] = _OnDisk(self._file.seek(0, 2), self._file.write(marked), reference)

    def take(self, client: str) -> State:
        """Give the client's copy, and forget it."""
        held = self._copies[client]
        self.forget(client)
        if not isinstance(held, _OnDisk):
            return held
        self._file.seek(held.start)
        return held.reference | safetensors.torch.load(self._file.read(held.size))

    def forget(self, client: str) -> None:
        if isinstance(held := self._copies.pop(client, None), dict):
            self._in_memory -= size_in_bytes(held)
