"""The hash-chained, signed ledger.

A line is one JSON object. Its `previous` is the SHA-256 of the line before, and its last member is an
Ed25519 signature of the line without that member. The head file repeats the newest line, so a ledger
that was cut short is noticed.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ValidationError

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence.entries import ENTRY, FORMAT, Entry, Start
from fedwitness.files import write_atomically

MAX_LINE_BYTES = 32 << 20
_SIGNATURE_KEY = b',"signature":"'
_SIGNATURE_BYTES = len(_SIGNATURE_KEY) + 128 + len(b'"}')

AnyEntry = TypeVar("AnyEntry", bound=Entry)


def head_path(ledger: Path) -> Path:
    return ledger.with_suffix(".head")


def line_hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def is_signed(line: bytes, key: Ed25519PublicKey) -> bool:
    body, member = line[:-_SIGNATURE_BYTES], line[-_SIGNATURE_BYTES:]
    try:
        signature = bytes.fromhex(member[len(_SIGNATURE_KEY) : -2].decode())
        key.verify(signature, body + b"}")
    except (InvalidSignature, ValueError):
        return False
    return member == _SIGNATURE_KEY + signature.hex().encode() + b'"}'


@dataclass(frozen=True)
class Chain:
    """A ledger that passed its check."""

    start: Start
    entries: list[Entry]
    last_line: bytes
    length: int  # in bytes, without a torn last line
    torn: bool

    @property
    def head(self) -> str:
        return line_hash(self.last_line)


def read_chain(path: Path, public_key: Ed25519PublicKey | None = None, every_signature: bool = False) -> Chain:
    """Check a ledger. The last signature covers the whole chain; `every_signature` finds the bad line too."""
    try:
        head = head_path(path).read_bytes().strip()
    except FileNotFoundError:
        raise EvidenceError(f"{head_path(path)} is missing, so the ledger may have been cut short.") from None
    chain = _read_lines(path, public_key, every_signature)
    try:
        newest = ENTRY.validate_json(head)
    except ValidationError:
        raise EvidenceError(f"{head_path(path)} is damaged.") from None
    if not is_signed(head, _key_of(chain.start)):
        raise EvidenceError(f"{head_path(path)} has a bad signature.")
    if newest.index >= len(chain.entries):
        raise EvidenceError(
            f"The ledger was cut short: it has {len(chain.entries)} entries, and its signed head is "
            f"entry {newest.index + 1}."
        )
    if newest != chain.entries[newest.index]:
        raise EvidenceError(f"The ledger was rewritten: line {newest.index + 1} is not its signed head.")
    return chain


def _read_lines(path: Path, public_key: Ed25519PublicKey | None, every_signature: bool) -> Chain:
    entries: list[Entry] = []
    previous, last_line, torn = "", b"", False
    for number, raw in enumerate(_raw_lines(path), start=1):
        line = raw.strip()
        if not line:
            continue
        try:
            entry = ENTRY.validate_json(line)
        except ValidationError:
            if not entries:
                _refuse_newer_format(line)
            if torn := not raw.endswith(b"\n"):
                break  # a crash during the write; the copy it names never left
            raise EvidenceError(f"Line {number} of the ledger is not a valid entry.") from None
        if not entries:
            _refuse_newer_format(line)
            if not isinstance(entry, Start):
                raise EvidenceError("The ledger does not begin with its start entry.")
            start, key = entry, _key_of(entry)
            if public_key and public_key.public_bytes_raw() != key.public_bytes_raw():
                raise EvidenceError("The ledger was not signed with the public key that you supplied.")
        if entry.index != len(entries) or entry.previous != previous:
            raise EvidenceError(f"The ledger's chain breaks at line {number}: a line was changed, added or lost.")
        if every_signature and not is_signed(line, key):
            raise EvidenceError(f"Line {number} of the ledger has a bad signature.")
        entries.append(entry)
        previous, last_line = line_hash(line), line
    if not entries:
        raise EvidenceError("The ledger has no entries.")
    if not is_signed(last_line, key):
        raise EvidenceError("The last line of the ledger has a bad signature.")
    return Chain(start, entries, last_line, path.stat().st_size - len(raw) * torn, torn)


def _raw_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while raw := file.readline(MAX_LINE_BYTES):
            if len(raw) == MAX_LINE_BYTES:
                raise EvidenceError(f"A line of the ledger is longer than {MAX_LINE_BYTES} bytes.")
            yield raw


def _refuse_newer_format(line: bytes) -> None:
    try:
        version = json.loads(line)["format"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"This run has format {version}; this fedwitness reads up to {FORMAT}. Upgrade it.")


def _key_of(start: Start) -> Ed25519PublicKey:
    try:
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(start.public_key))
    except ValueError:
        raise EvidenceError("The ledger's public key is damaged.") from None


def mend_tail(path: Path, public_key: Ed25519PublicKey) -> None:
    """Drop a torn last line, or complete it from the head file if that holds it. Needs the run's lock."""
    chain = _read_lines(path, public_key, every_signature=False)
    head = head_path(path).read_bytes().strip() if head_path(path).exists() else b""
    with path.open("r+b") as file:
        file.truncate(chain.length)
        file.seek(chain.length - 1)
        if file.read(1) != b"\n":
            file.write(b"\n")
        if is_signed(head, public_key) and ENTRY.validate_json(head).previous == chain.head:
            file.write(head + b"\n")
        file.flush()
        os.fsync(file.fileno())


class LedgerWriter:
    def __init__(self, path: Path, key: Ed25519PrivateKey, chain: Chain | None = None) -> None:
        self._path, self._key = path, key
        self.count, self.last_line = (len(chain.entries), chain.last_line) if chain else (0, b"")

    def append(self, entry: AnyEntry) -> AnyEntry:
        """Returns once the entry is on the disk. A failed write leaves the ledger as it was."""
        previous = line_hash(self.last_line) if self.count else ""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        linked = entry.model_copy(update={"index": self.count, "previous": previous, "time": time})
        body = linked.model_dump_json().encode()
        line = body[:-1] + _SIGNATURE_KEY + self._key.sign(body).hex().encode() + b'"}'
        with self._path.open("ab", buffering=0) as file:
            length = file.tell()
            try:
                remaining = memoryview(line + b"\n")
                while remaining:
                    remaining = remaining[file.write(remaining) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(length)
                raise
        self.count, self.last_line = self.count + 1, line
        write_atomically(head_path(self._path), line + b"\n")
        return linked  # type: ignore[return-value]
