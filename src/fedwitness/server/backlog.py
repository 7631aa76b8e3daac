"""Updates whose clip or weight is known only when the round ends. They wait on the disk."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedwitness.server.rules.base import Update
from fedwitness.server.shelf import Place, Shelf

IN_MEMORY_BYTES = 8 << 20  # a small model's round never touches the disk


class Backlog:
    """Keeps updates on the disk until the round's end."""

    def __init__(self, folder: Path) -> None:
        self._shelf = Shelf(folder, IN_MEMORY_BYTES)
        self._waiting: list[tuple[Update, Place, Place]] = []

    def put(self, update: Update) -> None:
        places = self._shelf.put(update.parameters), self._shelf.put(update.buffers)
        self._waiting.append((replace(update, parameters={}, buffers={}), *places))

    def __iter__(self) -> Iterator[Update]:
        for update, parameters, buffers in self._waiting:
            yield replace(update, parameters=self._shelf.get(parameters), buffers=self._shelf.get(buffers))
