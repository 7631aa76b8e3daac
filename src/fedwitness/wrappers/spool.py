"""Replies that wait on the disk for a strategy, so that memory does not grow with the clients."""

from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord

from fedwitness.files import nameless_file

IN_MEMORY_BYTES = 8 << 20  # a small model's round never touches the disk


class Spool:
    """Keeps arrays in a scratch file."""

    def __init__(self, folder: Path) -> None:
        self.file = nameless_file(self, folder, IN_MEMORY_BYTES)

    def keep(self, arrays: ArrayRecord) -> ArrayRecord:
        """Move the arrays to the file, and give a record that reads them from there."""
        kept = ArrayRecord()  # filled afterwards, since the constructor would read each array back in
        kept.update((key, SpooledArray(array, self)) for key, array in arrays.items())
        return kept


class SpooledArray(Array):
    """An Array that reads its data anew for each use."""

    def __init__(self, array: Array, spool: Spool) -> None:
        self.dtype, self.shape, self.stype, self._spool = array.dtype, array.shape, array.stype, spool
        self.data = array.data

    @property
    def data(self) -> bytes:
        self._spool.file.seek(self._start)
        return self._spool.file.read(self._size)

    @data.setter
    def data(self, content: bytes) -> None:
        self._start = self._spool.file.seek(0, 2)
        self._size = self._spool.file.write(content)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self.dtype, self.shape, self.stype, self.data)
