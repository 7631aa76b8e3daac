"""Folders of image files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedwitness.data.dataset import Examples
from fedwitness.data.images import conform
from fedwitness.data.labels import number_classes
from fedwitness.errors import InputError

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def read_folder(folder: Path, channels: int | None, size: tuple[int, int] | None) -> Examples:
    """Read CLASS/image files, directly or under train/ and test/."""
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    train = next((inside[name] for name in TRAIN_FOLDERS if name in inside), folder)
    test = next((inside[name] for name in TEST_FOLDERS if name in inside), None)
    if test is None and train is not folder and _loose_images(train):
        train = folder  # a class of vehicles, not a split
    elif test and train is folder and _subfolders(test):
        raise InputError(f"{folder} has {test.name}/ but no train/.")
    splits = [train, test] if test and train is not folder else [train]

    names = [path.name for path in _subfolders(train)]
    files: list[list[tuple[Path, str]]] = []
    for split in splits:
        if stray := _loose_images(split):
            raise InputError(f"{stray[0]} has no class. Put the images of each class in a subfolder.")
        files.append([(file, group.name) for group in _subfolders(split) for file in image_files(group)])
        if unknown := sorted({name for _, name in files[-1]} - set(names)):
            raise InputError(f"{split} has classes that {train} lacks: {', '.join(unknown[:10])}.")
    if not files[0]:
        raise InputError(f"{train} holds no IDX files and no class subfolders with images.")

    numbers, class_names = number_classes(np.array(names), str(train))
    number_of = dict(zip(names, numbers, strict=True))
    labelled = [entry for split_files in files for entry in split_files]
    x = read_images([file for file, _ in labelled], channels, size)
    y = np.array([number_of[name] for _, name in labelled])
    return Examples(x, y, len(labelled) - len(files[0]), class_names)


def image_files(folder: Path) -> list[Path]:
    """Every image under the folder, in a fixed order, without hidden files or what archivers leave."""
    files = []
    for parent, children, names in os.walk(folder):
        children[:] = filter(_is_visible, children)
        files += [Path(parent, name) for name in names if _is_image(name)]
    return sorted(files)


def read_images(files: Sequence[Path], channels: int | None, size: tuple[int, int] | None) -> Tensor:
    images: list[Tensor] = []
    for file in files:
        images.append(conform(_decode(file)[None], channels, size, str(file))[0])
        if images[-1].shape[1:] != images[0].shape[1:]:
            raise InputError(f"{files[0]} and {file} differ in size. Set data.size to resize all images.")
    depth = max(len(image) for image in images)
    return torch.stack([image.expand(depth, -1, -1) for image in images])


def _decode(file: Path) -> Tensor:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode in ("I", "F"):
                raise ValueError("it has 32-bit pixels of unknown range")
            if image.mode.startswith("I;16"):  # Pillow's own conversion clips these at 255
                pixels = np.rint(np.array(image) / 257).astype(np.uint8)
            else:
                pixels = np.array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image: {error}") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def _loose_images(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_image(path.name) and path.is_file())


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _is_image(name: str) -> bool:
    return _is_visible(name) and Path(name).suffix.lower() in SUFFIXES
