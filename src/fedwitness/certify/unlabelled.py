"""Inputs to predict on, which need no labels."""

from pathlib import Path

from torch import Tensor

from fedwitness.data.folders import SUFFIXES, image_files, read_images
from fedwitness.data.images import conform, to_tensor
from fedwitness.data.npz import read_npz_images
from fedwitness.errors import InputError


def read_unlabelled(path: Path, shape: tuple[int, ...]) -> tuple[Tensor, list[str] | None]:
    """An image, a folder of images or an .npz file, brought to `shape`. Files also give their names."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    channels, size = (shape[0], (shape[1], shape[2])) if len(shape) == 3 else (None, None)
    if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
        return conform(to_tensor(read_npz_images(path), str(path)), channels, size, str(path)), None
    files, root = (image_files(path), path) if path.is_dir() else ([path], path.parent)
    if not files:
        raise InputError(f"{path} holds no images.")
    return read_images(files, channels, size), [file.relative_to(root).as_posix() for file in files]
