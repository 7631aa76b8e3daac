"""Runs of bytes that are fetched on demand, from memory or from a file."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor


@dataclass(frozen=True)
class Blob:
    """A run of bytes, which is fetched only when it is read."""

    fetch: Callable[[int, int], bytearray]  # from a start to a stop
    size: int
    start: int = 0

    @classmethod
    def of(cls, content: bytes) -> "Blob":
        """A blob over bytes in memory."""
        return cls(lambda start, stop: bytearray(memoryview(content)[start:stop]), len(content))

    def part(self, start: int, size: int) -> "Blob":
        """A stretch of the blob, unread. Raises ValueError or EOFError unless it lies within."""
        if not (isinstance(start, int) and isinstance(size, int)) or start < 0 or size < 0:
            raise ValueError("impossible offset or length")
        if start + size > self.size:
            raise EOFError("the data is cut short")
        return Blob(self.fetch, size, self.start + start)

    def read(self) -> bytearray:
        """Fetch all the bytes."""
        return self.fetch(self.start, self.start + self.size)

    def head(self, most: int) -> bytes:
        """Fetch the first bytes, up to `most`."""
        return bytes(self.part(0, min(most, self.size)).read())

    def tensor(self, dtype: torch.dtype) -> Tensor:
        """Fetch the bytes as a flat tensor."""
        return torch.frombuffer(self.read(), dtype=dtype) if self.size else torch.empty(0, dtype=dtype)

    def stream(self) -> BinaryIO:
        """The blob as a file that can be read and sought in."""
        return _Stream(self)


class _Stream(io.BufferedReader):
    def __init__(self, blob: Blob) -> None:
        super().__init__(_RawStream(blob))
        self._size = blob.size

    def read(self, size: int | None = -1) -> bytes:
        """Read no more than is left, since Python would reserve any size that the file claims."""
        return super().read(self._size if size is None or not 0 <= size <= self._size else size)


class _RawStream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise EOFError("an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._blob.size - self._position))
        if size:
            buffer[:size] = self._blob.part(self._position, size).read()
        self._position += size
        return size
