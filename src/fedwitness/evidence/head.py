"""The head file, which makes a ledger that was cut short noticeable.

Its first line is a seal: the number of entries and the hash of the newest, signed. No line of the ledger
is a seal, so cutting both files needs the signing key. Its second line is a spare of the newest entry.
"""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedwitness.errors import EvidenceError
from fedwitness.evidence.signing import is_signed, line_hash, signed
from fedwitness.files import write_atomically

MAX_LINE_BYTES = 64 << 20
_SEAL = re.compile(rb'\{"entries":([1-9]\d{0,15}),"head":"([0-9a-f]{64})","signature":"[0-9a-f]{128}"\}')


@dataclass(frozen=True)
class Head:
    """The signed length and last hash of a ledger."""

    entries: int
    hash: str
    seal: bytes
    spare: bytes

    def check(self, lines: list[bytes], key: Ed25519PublicKey) -> None:
        """Raise EvidenceError unless the ledger holds its head. It may be ahead: it is written first."""
        if not is_signed(self.seal, key):
            raise EvidenceError("The ledger's head file has a bad signature.")
        if self.entries > len(lines):
            raise EvidenceError(
                f"The ledger was cut short: it has {len(lines)} entries, and its signed head counts "
                f"{self.entries}."
            )
        if line_hash(lines[self.entries - 1]) != self.hash:
            raise EvidenceError(f"The ledger was rewritten: line {self.entries} is not its signed head.")


def head_path(ledger: Path) -> Path:
    """Give the path of a ledger's head file."""
    return ledger.with_suffix(".head")


def read_head(ledger: Path, key: Ed25519PublicKey) -> Head:
    """Read a ledger's head file, or raise EvidenceError."""
    path = head_path(ledger)
    if not path.is_file():
        raise EvidenceError(f"{path} is missing, so the ledger may have been cut short.")
    for _ in range(2):  # a running server may be overwriting it at this very moment
        with path.open("rb") as file:
            seal = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8).strip()
            spare = file.readline(MAX_LINE_BYTES).strip()
        if is_signed(seal, key):
            break
    if not (match := _SEAL.fullmatch(seal)):
        raise EvidenceError(f"{path} is damaged, so the ledger may have been cut short.")
    return Head(int(match[1]), match[2].decode(), seal, spare)


def write_head(ledger: Path, entries: int, newest: bytes, key: Ed25519PrivateKey) -> None:
    """Overwrite the head in place, unsynced: the seal fits a sector, so a crash leaves the old or the new."""
    seal = signed(f'{{"entries":{entries},"head":"{line_hash(newest)}"}}'.encode(), key)
    path, content = head_path(ledger), seal + b"\n" + newest + b"\n"
    if not path.exists():
        return write_atomically(path, content)
    with path.open("r+b", buffering=0) as file:
        # A full disk can only cut the spare short: the seal lies in a block that the file already has.
        os.ftruncate(file.fileno(), os.pwrite(file.fileno(), content, 0))
