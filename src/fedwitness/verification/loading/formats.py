"""Tell a file's format from its first bytes, and get its tensors out."""

from typing import Literal

from fedwitness.errors import InputError
from fedwitness.verification.loading.archives import DESCRIPTION, UNPACK, read_torch, read_zip
from fedwitness.verification.loading.arrays import NPY_MAGIC, read_npy, read_pickled
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.distcp import INDEX_FILE, is_index, read_distcp
from fedwitness.verification.loading.safetensors_file import read_safetensors
from fedwitness.verification.loading.tree import Contents, flatten

Format = Literal["safetensors", "zip", "pickle", "npy", "gguf", "onnx"]

HEAD = 32  # bytes that tell every format apart: the longest sign is Git LFS's 23
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.",
    b"\x1f\x8b": f"it is compressed with gzip. {UNPACK}",
    b"BZh": f"it is compressed with bzip2. {UNPACK}",
    b"\xfd7zXZ": f"it is compressed with xz. {UNPACK}",
    b"\x28\xb5\x2f\xfd": f"it is compressed with zstd. {UNPACK}",
    b"\x89HDF": "it is an HDF5 (Keras) file. Convert it to ONNX.",
}
_ONNX_SECOND_TAGS = b"\x12\x1a\x22\x28\x32\x3a\x42"  # of the fields that can follow the IR version


def format_of(head: bytes) -> Format | None:
    """The format that a file's first bytes show, or None."""
    if head[8:9] == b"{" and head[4:8] == bytes(4):  # a JSON header, after its length in eight bytes
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head.startswith(b"GGUF"):
        return "gguf"
    if head.startswith(NPY_MAGIC):
        return "npy"
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "pickle"
    if len(head) > 2 and head[0] == 0x08 and head[2] in _ONNX_SECOND_TAGS:  # 0x08 is the IR version's tag
        return "onnx"
    return None


def read_contents(name: str, folder: Folder) -> Contents:
    """The tensors of a file in any known format. Raises InputError, with advice, for any other."""
    content, budget = folder.open(name), folder.budget
    head = content.head(HEAD)
    match format_of(head):
        case "safetensors":
            return flatten(read_safetensors(content, budget), "safetensors", budget)
        case "zip" if name.endswith(".distcp"):
            raise InputError(
                f"it is part of a distributed checkpoint, and needs the hidden file {INDEX_FILE}."
            )
        case "zip":
            return read_zip(content, budget)
        case "npy":
            return flatten(read_npy(content, budget), "NumPy array", budget)
        case "pickle" if name == DESCRIPTION and folder.has("version"):  # torch.save's zip file, unpacked
            return read_torch(folder, "", budget)
        case "pickle":
            root, is_torch = read_pickled(content, budget)
            if is_index(root):
                return read_distcp(root, folder)
            return flatten(root, "old-style PyTorch checkpoint" if is_torch else "Python pickle", budget)
        case "gguf":
            try:
                from fedwitness.verification.loading.gguf_file import read_gguf
            except ImportError:
                raise InputError("it is a GGUF model. To read it: pip install 'fedwitness[gguf]'") from None
            return read_gguf(content, budget)
        case "onnx":
            try:
                from fedwitness.verification.loading.onnx.reading import read_onnx
            except ImportError:
                raise InputError("it is an ONNX model. To read it: pip install 'fedwitness[onnx]'") from None
            return read_onnx(content, folder, budget)
    if not head:
        raise InputError("the file is empty.")
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(advice)
    raise InputError(
        "it is not a model file: expected safetensors, a PyTorch checkpoint, NumPy .npz, GGUF or ONNX."
    )
