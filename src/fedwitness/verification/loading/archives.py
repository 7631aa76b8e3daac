"""Zip archives: PyTorch checkpoints and NumPy's .npz."""

import struct
import zipfile
import zlib
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from fedwitness.errors import InputError
from fedwitness.verification.loading.arrays import NPY_MAGIC, is_storage, read_npy
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.pickles import read_pickle
from fedwitness.verification.loading.tree import Contents, flatten

DESCRIPTION = "data.pkl"  # the member in which torch.save pickles all but the tensors' values
UNPACK = "Unpack it and give the checkpoint inside."
_SAVE_STATE = "In a sandbox, load it and save its state_dict as safetensors."
# What precedes a member's bytes: a signature, fields that the directory repeats, and two lengths to skip.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENTRY_BYTES = 256  # of the directory, for each tensor allowed: 46 of fields, and a generous name
_END_RECORD_BYTES = 2**17  # zipfile looks this far back for the record that locates the directory


class Archive:
    """The members of a zip file. Checksums are not compared: torch does not, and may write none."""

    def __init__(self, content: Blob, budget: Budget) -> None:
        self._content = content
        self._budget = budget
        most = _END_RECORD_BYTES + _ENTRY_BYTES * budget.tensors.limit

        def fetch(start: int, stop: int) -> bytearray:
            """zipfile reads the whole directory at once, and makes an object of each entry."""
            if stop - start > most:
                budget.tensors.spend(budget.tensors.limit + 1)
            return content.fetch(start, stop)

        with zipfile.ZipFile(Blob(fetch, content.size, content.start).stream()) as archive:
            self.members = {member.filename: member for member in archive.infolist()}
        budget.visits.spend(len(self.members))

    def open(self, name: str) -> Blob:
        """One member's bytes. A compressed one is unpacked within the budget."""
        member = self.members[name]
        header = self._content.part(member.header_offset, _LOCAL_HEADER.size)
        signature, *lengths = _LOCAL_HEADER.unpack(header.read())
        if signature != b"PK\x03\x04":
            raise ValueError("a zip member is not where the directory says")
        data = self._content.part(member.header_offset + header.size + sum(lengths), member.compress_size)
        if member.compress_type == zipfile.ZIP_STORED:
            return data
        if member.compress_type != zipfile.ZIP_DEFLATED:  # what the others unpack to cannot be bounded
            raise InputError(f"it uses a compression that neither PyTorch nor NumPy writes. {UNPACK}")
        self._budget.held_bytes.spend(max(member.file_size, data.size))
        # The bound is at least 1, since 0 would mean that there is none.
        return Blob.of(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.read(), member.file_size or 1))

    def has(self, name: str) -> bool:
        """Whether there is such a member."""
        return name in self.members

    @property
    def torch_folder(self) -> str | None:
        """The start of the members' names, if torch.save wrote this archive."""
        names = [name for name in self.members if PurePosixPath(name).name == DESCRIPTION]
        return min(names, key=len).removesuffix(DESCRIPTION) if names else None


def saved_object(members: Archive | Folder, top: str, budget: Budget) -> Any:
    """What was given to torch.save, as inert data. Its members, zipped or unpacked, start with `top`."""

    @cache
    def member(name: str) -> Blob:
        return members.open(top + name)

    if members.has(f"{top}byteorder") and member("byteorder").head(3) == b"big":
        raise InputError(f"it was saved on a big-endian machine. {_SAVE_STATE}")
    budget.held_bytes.spend(member(DESCRIPTION).size)
    root, references = read_pickle(member(DESCRIPTION).stream(), budget)
    for storage in filter(is_storage, references):
        storage.data = member(f"data/{storage.id[2]}")
    return root


def read_zip(content: Blob, budget: Budget) -> Contents:
    """The tensors of a PyTorch checkpoint or an .npz. Any other zip file raises InputError."""
    archive = Archive(content, budget)
    base_names = {PurePosixPath(name).name for name in archive.members}
    if base_names & {"archive_format", "serialized_exported_program.json"}:
        raise InputError(f"it is a torch.export archive, whose loader can run code. {_SAVE_STATE}")
    if archive.torch_folder is not None:
        return read_torch(archive, archive.torch_folder, budget)
    arrays = {}
    for name in archive.members:
        if (data := archive.open(name)).head(len(NPY_MAGIC)) == NPY_MAGIC:
            arrays[name.removesuffix(".npy")] = read_npy(data, budget)
    if not arrays:
        raise InputError(f"it is a zip archive, but neither a PyTorch nor a NumPy one. {UNPACK}")
    return flatten(arrays, "NumPy archive", budget)


def read_torch(members: Archive | Folder, top: str, budget: Budget) -> Contents:
    """The tensors of a checkpoint or of TorchScript, zipped or unpacked."""
    if not members.has(f"{top}constants.pkl"):
        return flatten(saved_object(members, top, budget), "PyTorch checkpoint", budget)
    contents = flatten(saved_object(members, top, budget), "TorchScript archive", budget)
    if not contents.tensors:
        raise InputError(
            "it is a frozen TorchScript archive, whose weights only its code can name. "
            "In a sandbox, load it and export it to ONNX."
        )
    return contents
