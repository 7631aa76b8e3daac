"""Inputs to predict on, which need no labels."""

from pathlib import Path

from torch import Tensor

from fedwitness.data.dataset import is_table
from fedwitness.data.folders import image_files
from fedwitness.data.image_files import SUFFIXES, read_images, with_depth
from fedwitness.data.images import conform, to_tensor
from fedwitness.data.npz import read_npz_images
from fedwitness.encoding import Encoding
from fedwitness.errors import InputError


def read_unlabelled(
    path: Path, shape: tuple[int, ...], encoding: Encoding
) -> tuple[Tensor, list[str] | None]:
    """Read an image, a folder of images, a table or an .npz file at `shape`. Images give their names."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if is_table(path) or encoding.columns:
        from fedwitness.data.columns import read_features  # brings in pandas

        return read_features(path, encoding), None
    channels, size = (shape[0], (shape[1], shape[2])) if len(shape) == 3 else (None, None)
    if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
        found = to_tensor(read_npz_images(path), str(path), signals=len(shape) == 2)
        return conform(found, channels, size, str(path)), None
    files, root = (image_files(path), path) if path.is_dir() else ([path], path.parent)
    if not files:
        raise InputError(f"{path} holds no images.")
    images = read_images(files, channels, size, with_depth(encoding, files))
    return images, [file.relative_to(root).as_posix() for file in files]
