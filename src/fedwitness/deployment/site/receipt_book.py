"""The ledger heads that a site was shown, and holding a ledger against them."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import ValidationError

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.head import MAX_LINE_BYTES
from fedwitness.evidence.receipts import SignedHead
from fedwitness.evidence.signing import line_hash
from fedwitness.files import sync_folder, write_atomically
from fedwitness.stored import StoredFile

BOOK = "receipts.jsonl"

logger = logging.getLogger(__name__)


class Page(StoredFile):
    """One head that the site was shown, with its receipt."""

    head: SignedHead
    receipt: str


class ReceiptBook:
    """One run's pages, a line each. Beside them lies the run's key, by which the site can check a bundle."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path = folder / BOOK
        self._path.touch(mode=0o600)
        sync_folder(folder)
        self._pages = {page.head.delivery.entry: page for page in read_pages(self._path)}

    def keep(self, page: Page) -> None:
        """Append the page. It is on the disk when this returns."""
        if not (pem := self._path.with_name(paths.PUBLIC_KEY)).exists():
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(page.head.delivery.run))
            write_atomically(pem, key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
        entry = page.head.delivery.entry
        if entry in self._pages and self._pages[entry].head == page.head:
            return  # the same copy again, after a lost reply
        if entry <= max(self._pages, default=-1):
            logger.warning(
                "The server's ledger has gone back to line %d, after showing this site line %d. It was "
                "rewritten, or restored from a backup. Keep %s: it proves that.",
                entry + 1,
                max(self._pages) + 1,
                self._path,
            )
        with self._path.open("r+b") as file:
            file.truncate(file.seek(file.read().rfind(b"\n") + 1))  # a line torn by a crash
            file.write(page.model_dump_json().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self._pages[entry] = page

    def receipts(self, entries: Sequence[int]) -> dict[str, str]:
        """Give the site's signatures for those of the entries that it holds."""
        return {str(entry): self._pages[entry].receipt for entry in entries if entry in self._pages}


def read_pages(path: Path) -> list[Page]:
    """Read a book's pages, and check the server's signature on each."""
    pages = []
    for number, line in _lines(path):
        try:
            pages.append(Page.model_validate_json(line))
        except ValidationError:
            if line.endswith(b"\n"):
                raise InputError(
                    f"Line {number} of {path} is not a receipt that this fedwitness reads."
                ) from None
            break
        if not pages[-1].head.is_signed():
            raise InputError(f"Line {number} of {path} lacks the server's signature, so it proves nothing.")
    return pages


def find_pages(path: Path) -> list[Page]:
    """Read the pages of a book, or of all the runs in a kit or a site's output folder."""
    books = (
        [path]
        if path.is_file()
        else [b for depth in range(3) for b in sorted(path.glob("*/" * depth + BOOK))]
    )
    pages = [page for book in books for page in read_pages(book)]
    if not pages:
        raise InputError(f"{path} holds no receipts. Give the folder that `fedwitness client` wrote to.")
    return pages


def check_ledger(pages: Sequence[Page], *ledgers: Path) -> list[Page]:
    """The pages that the ledgers bear out. Raises EvidenceError if one is contradicted."""
    chains = dict(_chain(each / paths.LEDGER if each.is_dir() else each) for each in ledgers)
    ours = [page for page in pages if page.head.delivery.run in chains]
    if not ours:
        raise EvidenceError(
            "This ledger has another key than any that the site was shown. It is another run's, or it was "
            "written afresh."
        )
    for page in ours:
        shown = page.head.delivery
        hashes = chains[shown.run]
        signed = f"the server signed line {shown.entry + 1} for {shown.client} in round {shown.round}"
        if shown.entry >= len(hashes):
            raise EvidenceError(f"The ledger was shortened: it has {len(hashes)} lines, and {signed}.")
        if hashes[shown.entry] != page.head.line_hash:
            raise EvidenceError(
                f"The ledger was rewritten: {signed}, and that line or an earlier one now differs."
            )
    return ours


def _chain(ledger: Path) -> tuple[str, list[str]]:
    """Each line's hash covers all before it. Signatures prove nothing here: the operator has the key."""
    run, hashes = "", list[str]()
    for number, line in _lines(ledger):
        try:
            entry = json.loads(line)
            run, previous = run or entry["public_key"], entry["previous"]
        except (ValueError, LookupError, TypeError, RecursionError):
            if not hashes:
                raise InputError(f"{ledger} is not a fedwitness ledger.") from None
            if line.endswith(b"\n"):
                raise EvidenceError(f"Line {number} of the ledger is not a valid entry.") from None
            break
        if previous != (hashes[-1] if hashes else ""):
            raise EvidenceError(f"The ledger was rewritten: its chain breaks at line {number}.")
        hashes.append(line_hash(line.strip()))
    if not hashes:
        raise InputError(f"{ledger} is empty.")
    return run, hashes


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
            if len(line) == MAX_LINE_BYTES:
                raise InputError(f"Line {number} of {path} is longer than {MAX_LINE_BYTES} bytes.")
            if line.strip():
                yield number, line.removeprefix(b"\xef\xbb\xbf")
