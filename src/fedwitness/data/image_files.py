"""Decoding image files."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedwitness.data.images import conform
from fedwitness.errors import InputError

SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}

logger = logging.getLogger(__name__)


def read_images(files: Sequence[Path], channels: int | None, size: tuple[int, int] | None) -> Tensor:
    images: list[Tensor] = []
    stacks = []
    for file in files:
        pixels, has_more_frames = _decode(file)
        stacks += [file] * has_more_frames
        images.append(conform(pixels[None], channels, size, str(file))[0])
        if images[-1].shape[1:] != images[0].shape[1:]:
            raise InputError(f"{files[0]} and {file} differ in size. Set data.size to resize all images.")
    if stacks:
        logger.warning(
            "%d files, such as %s, hold several frames. The first is read.", len(stacks), stacks[0]
        )
    depth = max(len(image) for image in images)
    return torch.stack([image.expand(depth, -1, -1) for image in images])


def _decode(file: Path) -> tuple[Tensor, bool]:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            # Pillow widens a 16-bit PGM to 32 bits, and its own conversion clips all of these at 255.
            if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
                pixels = np.rint(np.array(image) / 257).astype(np.uint8)
            elif image.mode in ("I", "F"):
                raise ValueError("it has 32-bit pixels of unknown range")
            else:
                pixels = np.array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
            # A camera's JPEG has its preview as a second frame.
            has_more_frames = getattr(stored, "is_animated", False) and stored.format != "MPO"
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image: {error}") from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1), has_more_frames
