"""Extending the ledger. Several processes may, each in its turn."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence.entries import ENTRY, Entry
from fedwitness.evidence.entry_list import AnyEntry
from fedwitness.evidence.head import MAX_LINE_BYTES, read_head, write_head
from fedwitness.evidence.ledger import Chain, read_lines
from fedwitness.evidence.locks import holding
from fedwitness.evidence.signing import is_signed, line_hash, signed
from fedwitness.files import write_atomically
from fedwitness.overrides import overridden


class LedgerWriter:
    """Links, signs and appends a ledger's entries."""

    def __init__(self, path: Path, key: Ed25519PrivateKey, chain: Chain, length: int) -> None:
        self._path, self._key, self.chain, self._length = path, key, chain, length
        self._threads, self._has_turn = threading.RLock(), False
        self.on_others: Callable[[list[Entry]], None] = lambda entries: None  # gets what other writers added

    @classmethod
    def create(cls, path: Path, key: Ed25519PrivateKey) -> Self:
        write_atomically(path, b"")
        return cls(path, key, Chain(key.public_key()), 0)

    @classmethod
    def resume(cls, path: Path, key: Ed25519PrivateKey) -> Self:
        """Open a ledger to extend it. A torn last line is dropped, or restored from the head file.

        A ledger that fails its check is left as it is.
        """
        with holding(path):
            head, chain = read_head(path, key.public_key()), read_lines(path, key.public_key())
            lost = chain.torn and head.entries == len(chain.lines) + 1 and line_hash(head.spare) == head.hash
            restored = [head.spare] if lost else []
            head.check(chain.lines + restored, chain.key)
            writer = cls(path, key, chain, path.stat().st_size - len(chain.torn))
            with path.open("rb") as file:
                if os.pread(file.fileno(), 1, writer._length - 1) != b"\n":
                    writer._write(b"\n")
            writer._extend(restored)
        return writer

    @property
    def count(self) -> int:
        return len(self.chain.lines)

    @property
    def last_line(self) -> bytes:
        return self.chain.lines[-1]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Take in what other writers have added, and keep them waiting for the length of the block."""
        with self._threads:
            if self._has_turn:
                yield
                return
            with holding(self._path), overridden(self, _has_turn=True):
                self._take_in_others()
                yield

    def append(self, entries: Iterable[AnyEntry]) -> list[AnyEntry]:
        """Write the entries to the disk, with one sync. A failed write adds none of them."""
        with self.turn():
            return self._append(entries)

    def _take_in_others(self) -> None:
        """What a killed writer left of a line is not taken, and the next write goes over it."""
        if (size := self._path.stat().st_size) == self._length:
            return
        with self._path.open("rb") as file:
            file.seek(self._length)
            whole, end, _ = file.read().rpartition(b"\n")
        lines, first = whole.split(b"\n") if end else [], self.count
        if size < self._length or not all(is_signed(line, self.chain.key) for line in lines):
            raise EvidenceError(f"{self._path} was changed by another program while it was being written.")
        self.chain.extend(lines)
        self._length += len(whole + end)
        self.on_others(self.chain.entries[first:])

    def _append(self, entries: Iterable[AnyEntry]) -> list[AnyEntry]:
        time, previous = datetime.now(UTC).isoformat(timespec="seconds"), self.chain.head
        linked, lines = [], []
        for index, entry in enumerate(entries, start=self.count):
            body = entry.model_copy(
                update={"index": index, "previous": previous, "time": time}
            ).model_dump_json()
            line = signed(body.encode(), self._key)
            if len(line) >= MAX_LINE_BYTES - 2:
                raise InputError(
                    f"A ledger entry of {len(line)} bytes is past the limit of {MAX_LINE_BYTES}."
                )
            # Read back first: a line that cannot be read would spoil the ledger for ever.
            linked.append(ENTRY.validate_json(line))
            lines.append(line)
            previous = line_hash(line)
        self._extend(lines)
        return linked  # type: ignore[return-value]

    def _extend(self, lines: list[bytes]) -> None:
        self._write(b"".join(line + b"\n" for line in lines))
        self.chain.extend(lines)
        write_head(self._path, self.count, self.last_line, self._key)

    def _write(self, content: bytes) -> None:
        with self._path.open("r+b", buffering=0) as file:
            file.truncate(self._length)
            file.seek(self._length)
            try:
                remaining = memoryview(content)
                while remaining:
                    remaining = remaining[file.write(remaining) :]
                os.fsync(file.fileno())
            except BaseException:
                file.truncate(self._length)
                raise
        self._length += len(content)
