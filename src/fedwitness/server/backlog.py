"""Updates whose clip or weight is known only when the round ends. They wait on the disk."""

from dataclasses import replace
from pathlib import Path

from fedwitness.server.rules.base import Update
from fedwitness.server.shelf import Shelf

IN_MEMORY_BYTES = 8 << 20  # a small model's round never touches the disk


class Backlog:
    """Keeps updates on the disk until the round's end."""

    def __init__(self, folder: Path) -> None:
        self._shelf = Shelf(folder, IN_MEMORY_BYTES)
        self.updates: list[Update] = []  # their parameters are read from the disk at each use

    def put(self, update: Update) -> None:
        parameters, buffers = map(self._shelf.put, (update.parameters, update.buffers))
        self.updates.append(replace(update, parameters=parameters, buffers=buffers))
