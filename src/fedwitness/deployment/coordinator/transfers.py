"""Flower's store of the messages in transit, with most of them on the disk."""

import os
from pathlib import Path

from fedwitness.files import nameless_file
from fedwitness.flower._internals import InMemoryObjectStore, ObjectTree, iterate_object_tree

IN_MEMORY_BYTES = 16 << 20  # a small model's round never touches the disk
# Flower cuts arrays into chunks of 5 MiB. Each gets a slot of its own, whose unused end takes no space.
SMALLEST_BYTES, SLOT_BYTES = 64 << 10, 8 << 20


class Transfers(InMemoryObjectStore):
    """Stores messages in transit. `folder` need not exist until the first large one."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = nameless_file(self, folder)
        self._on_disk: dict[str, tuple[int, int]] = {}  # slot and size, by object
        self._free: list[int] = []
        self._in_memory = 0
        self._trees: dict[str, ObjectTree] = {}  # as each message's sender gave it

    def preregister(self, run_id: int, object_tree: ObjectTree) -> list[str]:
        """Register a message's objects, and return those that are missing.

        Flower believes the first to name an object on what its children are, for every later message.
        Messages share objects, so one site could make the others wait for a child that never comes. Here each
        message keeps its own tree, and the store only learns which objects it needs.
        """
        root = object_tree.object_id
        parts = dict.fromkeys(each.object_id for each in iterate_object_tree(object_tree))
        flat = ObjectTree(object_id=root, children=[ObjectTree(object_id=p) for p in parts if p != root])
        with self.lock_store:
            missing = super().preregister(run_id, flat)
            self._trees[root] = object_tree
        return missing

    def get_object_tree(self, object_id: str) -> ObjectTree:
        with self.lock_store:
            return self._trees.get(object_id) or super().get_object_tree(object_id)

    def put(self, object_id: str, object_content: bytes) -> None:
        with self.lock_store:
            if self.holds(object_id):
                return
            super().put(object_id, object_content)
            size = len(object_content)
            self._in_memory += size
            if SMALLEST_BYTES <= size <= SLOT_BYTES and self._in_memory > IN_MEMORY_BYTES:
                self._move_to_disk(object_id, object_content)

    def holds(self, object_id: str) -> bool:
        with self.lock_store:
            return object_id in self.store and self.store[object_id].is_available

    def get(self, object_id: str) -> bytes | None:
        with self.lock_store:
            if object_id not in self._on_disk:
                return super().get(object_id)
            slot, size = self._on_disk[object_id]
            return os.pread(self._file.fileno(), size, slot * SLOT_BYTES)

    def delete(self, object_id: str) -> None:
        with self.lock_store:
            entry = self.store.get(object_id)
            super().delete(object_id)
            if entry and object_id not in self.store:
                self._trees.pop(object_id, None)
                self._in_memory -= len(entry.content)
                if place := self._on_disk.pop(object_id, None):
                    self._free.append(place[0])

    def _move_to_disk(self, object_id: str, content: bytes) -> None:
        """On a full disk it stays in memory, and the ledger's next write reports the cause."""
        slot = self._free[-1] if self._free else len(self._on_disk)
        try:
            if os.pwrite(self._file.fileno(), content, slot * SLOT_BYTES) < len(content):
                return
        except OSError:
            return
        del self._free[-1:]
        self._on_disk[object_id], self.store[object_id].content = (slot, len(content)), b""
        self._in_memory -= len(content)
