"""The copies that are out. Each is needed again with its reply, and all but a few wait on the disk."""

import weakref
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import safetensors.torch

from fedwitness.evidence.recording import serialised
from fedwitness.tensors import State, size_in_bytes

IN_MEMORY_BYTES = 256 << 20  # all the copies of a small model, and little beside a large one


class _OnDisk(NamedTuple):
    start: int
    size: int
    reference: State  # for the tensors that the mark left alone


class HeldCopies:
    def __init__(self, folder: Path) -> None:
        self._folder, self._copies = folder, dict[str, State | _OnDisk]()
        self._file: IO[bytes] | None = None
        self._in_memory = 0

    @property
    def clients(self) -> Collection[str]:
        return self._copies.keys()

    def put(self, client: str, copy: State, reference: State) -> None:
        if self._in_memory + size_in_bytes(copy) <= IN_MEMORY_BYTES:
            self._copies[client] = copy
            self._in_memory += size_in_bytes(copy)
            return
        if self._file is None:
            # In the run folder, since /tmp is often memory. It has no name, so a crash leaves nothing.
            self._file = TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        marked = serialised({name: each for name, each in copy.items() if each is not reference[name]})
        self._copies[client] = _OnDisk(self._file.seek(0, 2), self._file.write(marked), reference)

    def take(self, client: str) -> State:
        held = self._copies[client]
        self.forget(client)
        if not isinstance(held, _OnDisk):
            return held
        assert self._file
        self._file.seek(held.start)
        return held.reference | safetensors.torch.load(self._file.read(held.size))

    def forget(self, client: str) -> None:
        if isinstance(held := self._copies.pop(client, None), dict):
            self._in_memory -= size_in_bytes(held)
