"""Read the files of a suspect once each, so that the digest is of the very bytes that were parsed."""

import hashlib
import os
import stat
from pathlib import Path
from typing import BinaryIO

from fedwitness.errors import InputError
from fedwitness.verification.loading.limits import Budget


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
    path = folder / name
    if ".." in Path(name).parts or not path.resolve().is_relative_to(folder.resolve()):
        advice = " It is a link: if you trust it, copy the folder with `cp -rL`." if path.is_symlink() else ""
        raise InputError(f"it refers to {name[:200]!r}, which lies outside its folder.{advice}")
    return path


class Folder:
    """The folder that a suspect lies in. Files that the suspect names are read from here or not at all."""

    def __init__(self, path: Path, budget: Budget) -> None:
        self.path = path
        self._budget = budget
        self._contents: dict[str, bytes] = {}

    def read(self, name: str) -> bytes:
        """A file that the user named, which may be a link to anywhere."""
        if name not in self._contents:
            with open_regular(self.path / name) as file:
                size = os.fstat(file.fileno()).st_size
                self._budget.file_bytes.spend(size)
                self._contents[name] = file.read(size)
        return self._contents[name]

    def read_named_by_suspect(self, name: str) -> bytes:
        if not inside(self.path, name).exists():
            raise InputError(f"it needs the file {name[:200]!r} beside it, which is missing.")
        return self.read(name)

    @property
    def files_read(self) -> list[str]:
        return sorted(self._contents)

    def digest(self) -> str:
        """SHA-256 of the one file read or, for several, of what `sha256sum` prints for them in name order."""
        digests = {name: hashlib.sha256(self._contents[name]).hexdigest() for name in self.files_read}
        if len(digests) == 1:
            return digests.popitem()[1]
        listing = "".join(f"{digest}  {name}\n" for name, digest in digests.items())
        return hashlib.sha256(os.fsencode(listing)).hexdigest()
