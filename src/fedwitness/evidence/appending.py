"""Extending the ledger. Whoever does so holds the run folder's lock."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwitness.errors import InputError
from fedwitness.evidence.entries import ENTRY
from fedwitness.evidence.entry_list import AnyEntry
from fedwitness.evidence.head import MAX_LINE_BYTES, read_head, write_head
from fedwitness.evidence.ledger import Chain, read_lines
from fedwitness.evidence.signing import line_hash, signed
from fedwitness.files import write_atomically


class LedgerWriter:
    """Links, signs and appends a ledger's entries."""

    def __init__(self, path: Path, key: Ed25519PrivateKey, chain: Chain, length: int) -> None:
        self._path, self._key, self.chain, self._length = path, key, chain, length

    @classmethod
    def create(cls, path: Path, key: Ed25519PrivateKey) -> Self:
        write_atomically(path, b"")
        return cls(path, key, Chain(key.public_key()), 0)

    @classmethod
    def resume(cls, path: Path, key: Ed25519PrivateKey) -> Self:
        """Open a ledger to extend it. A torn last line is dropped, or restored from the head file.

        A ledger that fails its check is left as it is.
        """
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

    def append(self, entries: Iterable[AnyEntry]) -> list[AnyEntry]:
        """Write the entries to the disk, with one sync. A failed write adds none of them."""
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
