"""Tell a file's format from its first bytes, and get its tensors out."""

import io
import zipfile
from pathlib import PurePosixPath
from typing import Literal

import safetensors.torch

from fedwitness.errors import InputError
from fedwitness.verification.loading.arrays import NPY_MAGIC, is_storage, read_npy, read_pickled
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_INDEX_BYTES, Budget
from fedwitness.verification.loading.pickles import read_pickle
from fedwitness.verification.loading.tree import Contents, flatten, natural_key

Format = Literal["safetensors", "zip", "pickle", "npy", "onnx"]

_UNPACK = "Unpack it and give the checkpoint inside."
_SAVE_STATE = "In a sandbox, load it and save its state_dict as safetensors."
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.",
    b"\x1f\x8b": f"it is compressed with gzip. {_UNPACK}",
    b"BZh": f"it is compressed with bzip2. {_UNPACK}",
    b"\xfd7zXZ": f"it is compressed with xz. {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"it is compressed with zstd. {_UNPACK}",
    b"\x89HDF": "it is an HDF5 (Keras) file. Convert it to ONNX.",
}
_ONNX_SECOND_TAGS = b"\x12\x1a\x22\x28\x32\x3a\x42"


def format_of(head: bytes) -> Format | None:
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith(NPY_MAGIC):
        return "npy"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    if len(head) > 2 and head[0] == 0x08 and head[2] in _ONNX_SECOND_TAGS:  # 0x08 is the IR version's tag
        return "onnx"
    return None


def read_contents(content: bytes, folder: Folder, budget: Budget) -> Contents:
    match format_of(content[:16]):
        case "safetensors":
            return _read_safetensors(content, budget)
        case "zip":
            return _read_zip(content, budget)
        case "npy":
            return flatten(read_npy(content, budget), "NumPy array", budget)
        case "pickle":
            root, is_torch = read_pickled(io.BytesIO(content), budget)
            return flatten(root, "old-style PyTorch checkpoint" if is_torch else "Python pickle", budget)
        case "onnx":
            return _read_onnx(content, folder, budget)
    if not content:
        raise InputError("the file is empty.")
    for magic, advice in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(advice)
    raise InputError(
        "it is not a model file: expected safetensors, a PyTorch checkpoint, NumPy .npz or ONNX."
    )


def _read_safetensors(content: bytes, budget: Budget) -> Contents:
    header_size = int.from_bytes(content[:8], "little")
    if header_size > len(content):
        raise EOFError("the header is cut short")
    if header_size > MAX_INDEX_BYTES:
        raise InputError(f"its header is too large: the limit is {MAX_INDEX_BYTES:,} bytes.")
    if content.count(b"data_offsets", 0, header_size + 8) > budget.tensors.limit:
        budget.tensors.spend(budget.tensors.limit + 1)
    tensors = safetensors.torch.load(content)
    budget.values.spend(sum(tensor.numel() for tensor in tensors.values()))
    contents = flatten(tensors, "safetensors", budget, ordered=False)
    contents.tensors = {name: contents.tensors[name] for name in sorted(contents.tensors, key=natural_key)}
    return contents


def _read_onnx(content: bytes, folder: Folder, budget: Budget) -> Contents:
    try:
        from fedwitness.verification.loading.onnx_graph import read_onnx
    except ImportError:
        raise InputError("it is an ONNX model. To read it: pip install 'fedwitness[onnx]'") from None
    return read_onnx(content, folder, budget)


def _read_zip(content: bytes, budget: Budget) -> Contents:
    # zipfile lists every member before we can look, so count the directory's entries first.
    if content.count(b"PK\x01\x02") > budget.tensors.limit:
        budget.tensors.spend(budget.tensors.limit + 1)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = archive.namelist()
        by_base_name = {PurePosixPath(name).name: name for name in names}
        if by_base_name.keys() & {"archive_format", "serialized_exported_program.json"}:
            raise InputError(f"it is a torch.export archive, whose loader can run code. {_SAVE_STATE}")
        if "data.pkl" in by_base_name:
            return _read_torch_archive(archive, by_base_name["data.pkl"].removesuffix("data.pkl"), budget)
        members = {name: _unpack(archive, name, budget) for name in names}
    arrays = {name.removesuffix(".npy"): data for name, data in members.items() if data.startswith(NPY_MAGIC)}
    if not arrays:
        raise InputError(f"it is a zip archive, but neither a PyTorch nor a NumPy one. {_UNPACK}")
    return flatten(arrays, "NumPy archive", budget)


def _read_torch_archive(archive: zipfile.ZipFile, top: str, budget: Budget) -> Contents:
    names = set(archive.namelist())
    if f"{top}byteorder" in names and _unpack(archive, f"{top}byteorder", budget) == b"big":
        raise InputError(f"it was saved on a big-endian machine. {_SAVE_STATE}")
    root, references = read_pickle(io.BytesIO(_unpack(archive, f"{top}data.pkl", budget)), budget)
    storages: dict[str, bytes] = {}
    for storage in filter(is_storage, references):
        key = storage.id[2]
        if key not in storages:
            storages[key] = _unpack(archive, f"{top}data/{key}", budget)
        storage.data = storages[key]
    if f"{top}constants.pkl" not in names:
        return flatten(root, "PyTorch checkpoint", budget)
    contents = flatten(root, "TorchScript archive", budget)
    if not contents.tensors:
        raise InputError(
            "it is a frozen TorchScript archive, whose weights only its code can name. "
            "In a sandbox, load it and export it to ONNX."
        )
    return contents


def _unpack(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others cannot be bounded
        raise InputError(f"it uses a compression that neither PyTorch nor NumPy writes. {_UNPACK}")
    budget.unpacked_bytes.spend(member.file_size)
    with archive.open(member) as file:
        return file.read(member.file_size)
