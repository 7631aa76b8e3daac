"""What a site was sent and asked to run, and holding a ledger against them."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import AwareDatetime, ValidationError

from fedwitness.deployment.site.work import Work
from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.head import MAX_LINE_BYTES
from fedwitness.evidence.receipts import SignedHead
from fedwitness.evidence.signing import line_hash
from fedwitness.files import sync_folder, write_atomically
from fedwitness.stored import StoredFile

BOOK = "receipts.jsonl"
ERRANDS = "errands.jsonl"  # beside it: an own app's messages that carry no model, and so no head

logger = logging.getLogger(__name__)


class Errand(StoredFile):
    """What one message asked of the site, and when."""

    time: AwareDatetime | None = None  # by the site's clock; older books have none
    work: Work | None = None  # none for the final model, and in older books


class Page(Errand):
    """A message with a copy: the head that the site was shown, and its receipt."""

    head: SignedHead
    receipt: str


Line = TypeVar("Line", bound=Errand)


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
        is_repeated = entry in self._pages and self._pages[entry].head == page.head  # as after a lost reply
        if is_repeated and not page.work:
            return
        if not is_repeated and entry <= max(self._pages, default=-1):
            logger.warning(
                "The server's ledger has gone back to line %d, after showing this site line %d. It was "
                "rewritten, or restored from a backup. Keep %s: it proves that.",
                entry + 1,
                max(self._pages) + 1,
                self._path,
            )
        append(self._path, page)
        self._pages[entry] = page

    def receipts(self, entries: Sequence[int]) -> dict[str, str]:
        """Give the site's signatures for those of the entries that it holds."""
        return {str(entry): self._pages[entry].receipt for entry in entries if entry in self._pages}


def append(path: Path, line: Errand) -> None:
    """Add a line to a book. It is on the disk when this returns."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("r+b") as file:
        if file.seek(0, os.SEEK_END) and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.seek(0)
            file.truncate(file.seek(file.read().rfind(b"\n") + 1))  # a line torn by a crash
        file.write(line.model_dump_json(exclude_none=True).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_pages(path: Path) -> list[Page]:
    """Read a book's pages, and check the server's signature on each."""
    pages = []
    for number, page in _read(path, Page):
        if not page.head.is_signed():
            raise InputError(f"Line {number} of {path} lacks the server's signature, so it proves nothing.")
        pages.append(page)
    return pages


def find_pages(path: Path, may_be_none: bool = False) -> list[Page]:
    """Read the pages of a book, or of all the runs in a kit or a site's output folder."""
    pages = [page for book in ([path] if path.is_file() else _found(path, BOOK)) for page in read_pages(book)]
    if not (pages or may_be_none):
        raise InputError(f"{path} holds no receipts. Give the folder that `fedwitness client` wrote to.")
    return pages


def find_errands(path: Path) -> list[Errand]:
    """Read the messages without a model of all the runs in a kit or a site's output folder."""
    return [errand for file in _found(path, ERRANDS) for _, errand in _read(file, Errand)]


def works_in(out: Path) -> Iterator[Work]:
    """Yield what a site's output folder says that the site ran with a copy."""
    lines = (line for book in out.glob(f"*/{BOOK}") for _, line in _read(book, Errand))
    return (line.work for line in lines if line.work)


def _found(folder: Path, name: str) -> list[Path]:
    return [file for depth in range(3) for file in sorted(folder.glob("*/" * depth + name))]


def _read(path: Path, kind: type[Line]) -> Iterator[tuple[int, Line]]:
    for number, line in _lines(path):
        try:
            yield number, kind.model_validate_json(line)
        except ValidationError:
            if line.endswith(b"\n"):  # any other was torn by a crash
                raise InputError(
                    f"Line {number} of {path} is not a receipt that this fedwitness reads."
                ) from None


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
        links = chains[shown.run]
        signed = f"the server signed line {shown.entry + 1} for {shown.client} in round {shown.round}"
        if shown.entry >= len(links):
            raise EvidenceError(f"The ledger was shortened: it has {len(links)} lines, and {signed}.")
        if links[shown.entry].hash != page.head.line_hash:
            raise EvidenceError(
                f"The ledger was rewritten: {signed}, and that line or an earlier one now differs."
            )
        recorded = links[shown.entry].digests
        if page.work and isinstance(recorded, dict) and recorded.get("code"):  # else it names no app
            ran = page.work.digests.model_dump()
            if other := [part for part in ran if recorded.get(part) != ran[part]]:
                raise EvidenceError(
                    f"The ledger misstates what {shown.client} was asked to run in round {shown.round}: "
                    f"line {shown.entry + 1} goes with other digests of the {' and '.join(other)}."
                )
    return ours


class _Link(NamedTuple):
    hash: str
    digests: Any  # for a copy: those of the latest program of its stage, if the ledger has any


def _chain(ledger: Path) -> tuple[str, list[_Link]]:
    """Each line's hash covers all before it. Signatures prove nothing here: the operator has the key."""
    run, links, programs = "", list[_Link](), dict[str, Any]()
    for number, line in _lines(ledger):
        try:
            entry = json.loads(line)
            run, previous = run or entry["public_key"], entry["previous"]
        except (ValueError, LookupError, TypeError, RecursionError):
            if not links:
                raise InputError(f"{ledger} is not a fedwitness ledger.") from None
            if line.endswith(b"\n"):
                raise EvidenceError(f"Line {number} of the ledger is not a valid entry.") from None
            break
        if previous != (links[-1].hash if links else ""):
            raise EvidenceError(f"The ledger was rewritten: its chain breaks at line {number}.")
        stage = str(entry.get("stage"))
        if entry.get("kind") == "program":
            programs[stage] = entry.get("digests")
        links.append(_Link(line_hash(line.strip()), programs.get(stage)))
    if not links:
        raise InputError(f"{ledger} is empty.")
    return run, links


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
            if len(line) == MAX_LINE_BYTES:
                raise InputError(f"Line {number} of {path} is longer than {MAX_LINE_BYTES} bytes.")
            if line.strip():
                yield number, line.removeprefix(b"\xef\xbb\xbf")
