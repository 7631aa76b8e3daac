"""IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from fedwitness.data.dataset import Examples
from fedwitness.data.labels import from_splits
from fedwitness.errors import InputError

NAME = re.compile(r"(?!\.)(?P<prefix>.*?)(?P<role>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
# By the format's type codes.
DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files by (split, role). A file kept both packed and unpacked counts once."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := NAME.fullmatch(path.name)) and path.is_file():
            split = "test" if re.search("t10k|test", match["prefix"].lower()) else "train"
            other = found.setdefault((split, match["role"].lower()), path)
            if not other.name.startswith(match["prefix"] + match["role"]):
                raise InputError(f"{folder} has both {other.name} and {path.name}. Keep one set a folder.")
    return found


def read_idx_folder(folder: Path) -> Examples:
    """The examples in a folder's IDX files of images and labels."""
    files = idx_files(folder)
    splits = []
    for split in sorted({split for split, _ in files}, reverse=True):
        for role in ("images", "labels"):
            if (split, role) not in files:
                raise InputError(f"{folder} has no IDX file with the {split} {role}.")
        splits.append((read_idx(files[split, "images"]), read_idx(files[split, "labels"])))
    return from_splits(splits, str(folder))


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, gzipped or not."""
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # by content: browsers unpack these files and keep the name
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in DTYPES or not 1 <= content[3] <= 4:
        raise InputError(f"{path} is not an IDX file.")
    dtype, start = np.dtype(DTYPES[content[2]]), 4 + 4 * content[3]
    shape = tuple(int.from_bytes(content[at : at + 4]) for at in range(4, start, 4))
    if len(content) != start + math.prod(shape) * dtype.itemsize or 0 in shape:
        raise InputError(f"{path} is cut short or damaged: its size does not fit its shape, {shape}.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
