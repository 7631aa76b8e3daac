"""Writes that a crash cannot leave half done, and reads that fail with a reason."""

import errno
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedwitness.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file durably, whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to fill, which then replaces `path` durably. It is readable by its owner only."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
    os.close(descriptor)
    temporary = Path(name)
    try:
        yield temporary
        temporary.chmod(0o600)  # a library may have put a file of its own there
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write scratch files by their relative names."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def sync_folder(folder: Path) -> None:
    """Flush a folder's list of names to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def nameless_file(owner: object, folder: Path, in_memory: int = 1) -> "tempfile.SpooledTemporaryFile[bytes]":
    """Scratch space for as long as `owner` lives. It touches `folder` only past `in_memory` bytes.

    Give the run folder, since /tmp is often memory. The file has no name, so a crash leaves nothing.
    """
    file = tempfile.SpooledTemporaryFile(in_memory, dir=str(folder))  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def is_disk_full(error: BaseException) -> bool:
    """Whether the error says that the disk or a quota is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise InputError if the block finds the file absent or closed to us: that is the user's to mend."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
