"""Reading the hash-chained, signed ledger.

A line is one signed JSON object that opens with its `index`, the SHA-256 of the line before as `previous`,
its `time` and its `kind`. So the last signature vouches for every byte, and checking that needs no parser.
"""

import codecs
import json
from binascii import hexlify
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence.entries import FORMAT, Entry, Start
from fedwitness.evidence.entry_list import AnyEntry, EntryList, parse_entry
from fedwitness.evidence.head import MAX_LINE_BYTES, read_head
from fedwitness.evidence.signing import is_signed

_OPENING = b'{"index":%d,"previous":"%s",'
_LINE_END = ord("\n")
_KINDS = {kind: kind.model_fields["kind"].default.encode() for kind in get_args(Entry)}


class Chain:
    """A ledger's lines, each linked to the one before."""

    def __init__(self, key: Ed25519PublicKey) -> None:
        self.key = key
        self.lines: list[bytes] = []
        self.entries: EntryList[Entry] = EntryList(self.lines)
        self.torn = b""  # what a crash left of a last line; the copy that it names never left
        self.seal = b""  # the head file's first line, when the chain was read
        self._by_kind: dict[bytes, list[bytes]] = defaultdict(list)
        self._head = b""

    @property
    def head(self) -> str:
        """The hash of the newest line, which stands for the whole ledger."""
        return self._head.decode()

    @property
    def content(self) -> bytes:
        """The ledger's file as it was written."""
        return b"\n".join([*self.lines, b""])

    @property
    def start(self) -> Start:
        if not isinstance(first := self.entries[0], Start):
            raise EvidenceError("The ledger does not begin with its start entry.")
        return first

    def of_kind(self, kind: type[AnyEntry]) -> EntryList[AnyEntry]:
        """Give the entries of one kind, in order."""
        return EntryList(self._by_kind[_KINDS[kind]])

    def extend(self, lines: Iterable[bytes]) -> None:
        """Add lines, each of which must link to the one before."""
        kept, by_kind = self.lines, self._by_kind
        for number, line in enumerate(lines, start=len(kept)):
            opening = _OPENING % (number, self._head)
            if not line.startswith(opening):
                raise EvidenceError(self._why_broken(line))
            at = line.find(b',"kind":"', len(opening)) + 9
            by_kind[line[at : line.find(b'"', at)]].append(line)
            kept.append(line)
            self._head = hexlify(sha256(line).digest())

    def each_signed_entry(self) -> Iterator[Entry]:
        """Checks each line's own signature, though the last already vouches for them all."""
        for number, line in enumerate(self.lines, start=1):
            if not is_signed(line, self.key):
                raise EvidenceError(_changed(number))
            yield parse_entry(line)

    def refuse_unknown_kinds(self) -> None:
        if unknown := sorted(self._by_kind.keys() - _KINDS.values()):
            kind = unknown[0].decode(errors="replace")
            raise InputError(
                f"This run has entries of kind {kind!r:.60}, from a newer fedwitness. Upgrade it."
            )

    def _why_broken(self, line: bytes) -> str:
        number = len(self.lines) + 1
        if self.lines and not is_signed(self.lines[-1], self.key):
            return _changed(number - 1)
        if not is_signed(line, self.key):
            return _changed(number)
        return f"The ledger's chain breaks at line {number}: a line was removed, repeated, moved or replaced."


def read_chain(path: Path, *trusted: Ed25519PublicKey) -> Chain:
    """Read a ledger, and check that it is whole and that one of the `trusted` keys signed it."""
    with path.open("rb") as file:
        _, key = _first_line(file, trusted)
    head = read_head(path, key)  # before the ledger, which a running server extends first
    chain = read_lines(path, key)
    head.check(chain.lines, key)
    chain.seal = head.seal
    return chain


def read_lines(path: Path, public_key: Ed25519PublicKey) -> Chain:
    """Read a ledger, and check it for everything but entries missing from its end."""
    chain = Chain(public_key)
    with path.open("rb", buffering=1 << 18) as file:
        chain.extend([_first_line(file, [public_key])[0]])
        chain.extend(_whole_lines(file, chain))
    if not is_signed(chain.lines[-1], public_key):
        raise EvidenceError(_changed(len(chain.lines)))
    chain.refuse_unknown_kinds()
    return chain


def _whole_lines(file: BinaryIO, chain: Chain) -> Iterator[bytes]:
    """Whatever ends the file without a line end or a signature is left in `chain.torn`."""
    while raw := file.readline(MAX_LINE_BYTES):
        line = raw.strip()
        if raw[-1] != _LINE_END and not is_signed(line, chain.key):
            if len(raw) == MAX_LINE_BYTES:
                raise EvidenceError(f"A line of the ledger is longer than {MAX_LINE_BYTES} bytes.")
            chain.torn = raw
            return
        if line:
            yield line


def _first_line(file: BinaryIO, trusted: Sequence[Ed25519PublicKey]) -> tuple[bytes, Ed25519PublicKey]:
    """Every format will sign its first line in this way, so that a newer run never looks tampered with."""
    line = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8).strip()
    try:
        first = json.loads(line)
        named, version = first["public_key"], int(first["format"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise EvidenceError("The ledger does not begin with its start entry.") from None
    key = next((key for key in trusted if key.public_bytes_raw().hex() == named), None)
    if key is None:
        raise EvidenceError("The ledger was signed with another key than the one it is checked against.")
    if not is_signed(line, key):
        raise EvidenceError(_changed(1))
    if version > FORMAT:
        raise InputError(f"This run has format {version}; this fedwitness reads up to {FORMAT}. Upgrade it.")
    return line, key


def _changed(number: int) -> str:
    return f"Line {number} of the ledger was changed or added: its signature does not match."
