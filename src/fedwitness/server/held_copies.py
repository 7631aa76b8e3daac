"""The copies that are out. Each is needed again with its reply, and all but a few wait on the disk."""

from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor

from fedwitness.server.shelf import Shelf
from fedwitness.tensors import LazyState, State, size_in_bytes

IN_MEMORY_BYTES = 64 << 20  # all the copies of a small model, and little beside a large one


class HeldCopies:
    """Keeps each copy that is out until its reply arrives."""

    def __init__(self, folder: Path) -> None:
        self._shelf = Shelf(folder)
        self._copies: dict[str, Mapping[str, Tensor]] = {}
        self._in_memory = 0

    @property
    def clients(self) -> Collection[str]:
        return self._copies.keys()

    def put(self, client: str, copy: State, reference: State) -> None:
        if self._in_memory + size_in_bytes(copy) <= IN_MEMORY_BYTES:
            self._copies[client] = copy
            self._in_memory += size_in_bytes(copy)
            return
        marked = self._shelf.put({name: each for name, each in copy.items() if each is not reference[name]})
        self._copies[client] = LazyState(
            reference, lambda name: (marked if name in marked else reference)[name]
        )

    def take(self, client: str) -> Mapping[str, Tensor]:
        """Give the client's copy, and forget it."""
        held = self._copies[client]
        self.forget(client)
        return held

    def forget(self, client: str) -> None:
        if isinstance(held := self._copies.pop(client, None), dict):
            self._in_memory -= size_in_bytes(held)
