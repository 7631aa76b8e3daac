"""Read the files of a suspect in parts, so that the digest is of the very bytes that are scored."""

import hashlib
import os
import stat
from pathlib import Path
from typing import BinaryIO

from fedwitness.errors import InputError
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.limits import Budget

# A read is checked in whole blocks. This size is hashed in 0.2 ms, and needs 1 MB of notes for each GB.
BLOCK = 256 * 1024
_REPOSITORIES = ("models--", "datasets--", "spaces--")
_STORE_MARK = ".huggingface-shared-blobs"


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file. Opening a pipe would hang, and opening a device can have effects."""
    if stat.S_ISREG(path.stat().st_mode):
        file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file
        file.close()
    raise InputError(f"{path.name!r} is not a regular file. Save the checkpoint to disk first.")


def inside(folder: Path, name: str) -> Path:
    """A file of a suspect's folder. A way out could pass off one of the auditor's own files as the leak."""
    path, home = folder / name, folder.resolve()
    target = path.resolve()
    if ".." in Path(name).parts or not (
        target.is_relative_to(home) or (path.is_symlink() and _is_cached(target, home))
    ):
        advice = " It is a link: if you trust it, copy the folder with `cp -rL`." if path.is_symlink() else ""
        raise InputError(f"it refers to {name[:200]!r}, which lies outside its folder.{advice}")
    return path


def _is_cached(target: Path, folder: Path) -> bool:
    """Whether `folder` is of a snapshot in Hugging Face's download cache, and `target` one of its blobs.

    CACHE/models--X/snapshots/Y links into models--X/blobs, and that links large files on to CACHE/blobs/XX.
    Those folders are left unresolved, so that they cannot themselves be links out.
    """
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith(_REPOSITORIES):
            own, shared = (parent / "blobs" for parent in snapshots.parents[:2])
            return target.parent == own or (
                target.parent.parent == shared and (shared / _STORE_MARK).exists()
            )
    return False


class _HashedFile:
    """A file that is hashed once, keeping the hash's state between blocks. A block that is read later must
    lead from the state before it to the state after it, so a file that has changed is never scored."""

    def __init__(self, path: Path, budget: Budget) -> None:
        self._path = path.resolve()
        self._states = [hashlib.sha256()]
        self._last_block = (-1, b"")  # small tensors share a block
        with open_regular(path) as file:
            self.size = os.fstat(file.fileno()).st_size
            budget.file_bytes.spend(self.size)
            for start in range(0, self.size, BLOCK):
                self._states.append(self._states[-1].copy())
                self._states[-1].update(self._read_block(file, start))
        self.sha256 = self._states[-1].hexdigest()

    def fetch(self, start: int, stop: int) -> bytearray:
        result = bytearray(stop - start)
        with open_regular(self._path) as file:
            for first in range(start - start % BLOCK, stop, BLOCK):
                low, high = max(start, first), min(stop, first + BLOCK)
                block = memoryview(self._checked_block(file, first))
                result[low - start : high - start] = block[low - first : high - first]
        return result

    def _checked_block(self, file: BinaryIO, start: int) -> bytes:
        last_start, block = self._last_block
        if last_start != start:
            block, state = self._read_block(file, start), self._states[start // BLOCK].copy()
            state.update(block)
            if state.digest() != self._states[start // BLOCK + 1].digest():
                raise self._changed()
            self._last_block = (start, block)
        return block

    def _read_block(self, file: BinaryIO, start: int) -> bytes:
        size = min(BLOCK, self.size - start)
        block = os.pread(file.fileno(), size, start)
        if len(block) < size:
            raise self._changed()
        return block

    def _changed(self) -> InputError:
        return InputError(f"{self._path.name!r} changed while it was being read. Trace a copy of it.")


class Folder:
    """The folder that a suspect lies in. Files that the suspect names are read from here or not at all."""

    def __init__(self, path: Path, budget: Budget) -> None:
        self.path = path
        self.budget = budget
        self._files: dict[str, _HashedFile] = {}

    def admit(self, name: str) -> None:
        """Hash a file, wherever it may link to. That is for the one that the auditor named."""
        if name not in self._files:
            self._files[name] = _HashedFile(self.path / name, self.budget)

    def has(self, name: str) -> bool:
        """Whether the folder holds a file of that name."""
        return name in self._files or inside(self.path, name).exists()

    def open(self, name: str) -> Blob:
        """Open a file that the suspect names. Raises InputError unless the folder holds it."""
        if not self.has(name):
            raise InputError(f"it needs the file {name[:200]!r} beside it, which is missing.")
        self.admit(name)
        return Blob(self._files[name].fetch, self._files[name].size)

    @property
    def files_read(self) -> list[str]:
        """The names of the files that were opened, sorted."""
        return sorted(self._files)

    def digest(self) -> str:
        """SHA-256 of the one file read or, for several, of what `sha256sum` prints for them in name order."""
        digests = {name: self._files[name].sha256 for name in self.files_read}
        if len(digests) == 1:
            return digests.popitem()[1]
        listing = "".join(f"{digest}  {name}\n" for name, digest in digests.items())
        return hashlib.sha256(os.fsencode(listing)).hexdigest()
