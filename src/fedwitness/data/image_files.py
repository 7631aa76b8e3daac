"""Decoding image files."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from fedwitness.data.images import conform
from fedwitness.encoding import DEPTHS, Encoding
from fedwitness.errors import InputError

SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
DIM = 16  # an image that peaks below white by this factor keeps at most 16 of 256 levels
TELLING_IMAGES = 20  # fewer may all be dark by chance
NEARLY_WHITE = 224  # of 255: a drawing that light would vanish on a white ground

logger = logging.getLogger(__name__)


def with_depth(encoding: Encoding, files: Sequence[Path]) -> Encoding:
    """The encoding with a depth for 16-bit files. They must fit its own, or it gets theirs."""
    if encoding.format == 1 or not (peaks := {f: peak for f in files if (peak := _peak(f)) is not None}):
        return encoding
    brightest = max(peaks, key=peaks.__getitem__)
    needed = next(bits for bits in DEPTHS if peaks[brightest] < 2**bits)
    bits, typical = encoding.bits or needed, statistics.median_high(peaks.values())
    if needed > bits:
        raise InputError(
            f"{brightest} has the grey value {peaks[brightest]:,}, and the federation's 16-bit files use "
            f"{bits} bits. Scale the images to that depth, or have the operator raise data.bits."
        )
    if len(peaks) >= TELLING_IMAGES and typical < 2**bits / DIM:
        cause = "the federation's use" if encoding.bits else f"{brightest} uses"
        raise InputError(
            f"Half of the 16-bit files peak at {typical:,} or less, while {cause} {bits} bits, so they would "
            "be nearly black. Scale all images to one depth."
        )
    return encoding.model_copy(update={"bits": bits})


def read_images(
    files: Sequence[Path], channels: int | None, size: tuple[int, int] | None, encoding: Encoding
) -> Tensor:
    """The files as uint8 NCHW. `encoding` comes from `with_depth`."""
    images: list[Tensor] = []
    stacks, wide_colour = [], {}
    for file in files:
        with _opened(file) as stored:
            is_wide_colour = _is_wide_colour(stored)
            pixels = torch.from_numpy(np.atleast_3d(_pixels(stored, encoding))).permute(2, 0, 1)
            # A camera's JPEG has its preview as a second frame.
            stacks += [file] * (getattr(stored, "is_animated", False) and stored.format != "MPO")
        if is_wide_colour and encoding.format > 1:
            wide_colour[file] = int(pixels.max())
        images.append(conform(pixels[None], channels, size, str(file))[0])
        if images[-1].shape[1:] != images[0].shape[1:]:
            raise InputError(f"{files[0]} and {file} differ in size. Set data.size to resize all images.")
    if wide_colour and max(wide_colour.values()) < 256 / DIM:
        raise InputError(
            f"{next(iter(wide_colour))} is a 16-bit colour file, of which only the upper 8 bits are read, "
            "and those are nearly black. Save the images in 8 bits, or scale them to all 16."
        )
    if len(stacks) > len(files) / 2 and encoding.format > 1:
        raise InputError(
            f"Most files, such as {stacks[0]}, hold several frames, and a model takes one. Save the frames "
            "that show the class as files of their own."
        )
    if stacks:
        logger.warning(
            "%d files, such as %s, hold several frames. The first is read.", len(stacks), stacks[0]
        )
    depth = max(len(image) for image in images)
    return torch.stack([image.expand(depth, -1, -1) for image in images])


@contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(file) as stored:
            yield stored
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image: {error}") from error


def _is_wide_grey(stored: Image.Image) -> bool:
    return stored.mode.startswith("I;16") or (stored.mode, stored.format) == ("I", "PPM")


def _is_wide_colour(stored: ImageFile.ImageFile) -> bool:
    return stored.mode.startswith("RGB") and any(";16" in str(tile.args) for tile in stored.tile)


def _peak(file: Path) -> int | None:
    """The highest value in a file of 16-bit grey."""
    with _opened(file) as stored:
        return int(np.array(stored).max()) if _is_wide_grey(stored) else None


def _pixels(stored: Image.Image, encoding: Encoding) -> np.ndarray:
    image = ImageOps.exif_transpose(stored)
    if _is_wide_grey(stored):  # Pillow's own conversion would clip at 255
        return np.rint(np.array(image) / ((2 ** (encoding.bits or 16) - 1) / 255)).astype(np.uint8)
    if image.mode in ("I", "F"):
        raise ValueError("it has 32-bit pixels of unknown range")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data and encoding.format > 1:
        image = _on_a_ground(image.convert("RGBA"))
    return np.array(image.convert(mode))


def _on_a_ground(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: on white, or on black if it is itself nearly white."""
    grey, alpha = np.array(image.convert("LA"), float).transpose(2, 0, 1)
    is_light = (grey * alpha).sum() > NEARLY_WHITE * alpha.sum()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
