"""RFC 3161 timestamps: an outside authority's word that a line of the ledger, and so all before it, existed.

Each is a file of its own beside the ledger, so a running federation can be stamped without taking its lock.
"""

import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.public_keys import MAX_KEY_FILE_BYTES
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.evidence.stored_files import read_bytes
from fedwitness.files import reading, write_atomically

if TYPE_CHECKING:
    from cryptography import x509

MAX_TOKEN_BYTES = 1 << 20  # a token with its chain of certificates has a few thousand
MAX_NAME_LENGTH = 200
TIMEOUT_SECONDS = 10.0  # a round waits for the answer
_NAME = re.compile(r"line-(\d{9})\.tsr")

Roots = list["x509.Certificate"]


@dataclass(frozen=True)
class Timestamp:
    """An authority's word on when a line of the ledger existed."""

    line: int  # counted from 1
    time: datetime
    authority: str
    checked: bool  # against certificates that the reader trusts; if not, anyone could have made it

    @property
    def moment(self) -> str:
        return self.time.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def load_roots(path: Path | None) -> Roots:
    """Read the certificates of the trusted authorities from a PEM file, if one is given."""
    if path is None:
        return []
    from cryptography import x509

    with reading(path), path.open("rb") as file:
        content = file.read(MAX_KEY_FILE_BYTES)
    try:
        return list(dict.fromkeys(x509.load_pem_x509_certificates(content)))
    except ValueError as error:
        raise InputError(f"{path} holds no certificate in PEM form.") from error


def stamp(run: RunFolder, url: str, roots: Roots) -> Timestamp:
    """Have the ledger's newest line stamped, unless it is. The authority sees only that line's SHA-256."""
    from fedwitness.evidence.timestamp_tokens import request_for

    line, number = run.chain.lines[-1], len(run.chain.lines)
    path = run.folder / paths.timestamp_file(number)
    if path.exists():
        return _read(run, path, number, roots)
    nonce = secrets.randbits(64)
    token = _post(url, request_for(line, nonce))
    try:
        made = _examine(token, line, number, roots, nonce)
    except ValueError as error:
        raise InputError(f"The timestamp authority's answer cannot be used: {error}.") from error
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, token)
    return made


def timestamp_files(run: RunFolder) -> dict[int, Path]:
    """List the timestamps by line. A running server may have stamped lines that `run` does not have."""
    named = ((_NAME.fullmatch(path.name), path) for path in (run.folder / paths.TIMESTAMPS).glob("*.tsr"))
    found = dict(sorted((int(match[1]), path) for match, path in named if match))
    known = len(run.entries)
    since = range(known + 1, len(run.reopened().entries) + 1) if max(found, default=0) > known else ()
    return {line: path for line, path in found.items() if line not in since}


def timestamps_of(run: RunFolder, roots: Roots) -> list[Timestamp]:
    """Read the timestamps in order. Raises EvidenceError if one does not fit the ledger, or `roots`."""
    return [_read(run, path, line, roots) for line, path in timestamp_files(run).items()]


def _read(run: RunFolder, path: Path, number: int, roots: Roots) -> Timestamp:
    if not 0 < number <= len(run.entries):
        raise EvidenceError(
            f"The ledger was cut short: it has {len(run.entries)} lines, and there is {path}."
        )
    try:
        return _examine(read_bytes(path, MAX_TOKEN_BYTES), run.entries.line(number - 1), number, roots)
    except ValueError as error:
        raise EvidenceError(f"{path} is no timestamp of the ledger's line {number}: {error}.") from error


def _examine(token: bytes, line: bytes, number: int, roots: Roots, nonce: int | None = None) -> Timestamp:
    """Raises ValueError with the reason."""
    from fedwitness.evidence.timestamp_tokens import examine

    time, authority = examine(token, line, roots, nonce)
    return Timestamp(number, time, authority[:MAX_NAME_LENGTH], bool(roots))


def _post(url: str, request: bytes) -> bytes:
    """No redirect is followed, and no message repeats the URL, which may hold a password."""
    import httpx

    headers = {"Content-Type": "application/timestamp-query", "Accept-Encoding": "identity"}
    started, content = time.monotonic(), b""
    try:
        with httpx.stream("POST", url, content=request, headers=headers, timeout=TIMEOUT_SECONDS) as answer:
            if answer.status_code != httpx.codes.OK:
                raise InputError(f"The timestamp authority answered with HTTP status {answer.status_code}.")
            for part in answer.iter_raw():
                content += part
                if len(content) > MAX_TOKEN_BYTES or time.monotonic() - started > TIMEOUT_SECONDS:
                    raise InputError("The timestamp authority's answer is too long, or too slow.")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"Cannot reach the timestamp authority: {error or type(error).__name__}.") from None
    return content
