"""A contact sheet, for judging synthetic images by eye."""

from io import BytesIO

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

COLUMNS, MAX_ROWS = 16, 50  # a sheet that is still easy to look over
TILE_SIDE = 56  # smaller images are enlarged towards this
GUTTER_GREY = 128  # mid-grey shows against both black and white


def contact_sheet(images: Tensor, labels: Tensor) -> bytes:
    """A PNG with a row for each class, of its first images. `images` is uint8 NCHW."""
    shown = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    classes = labels.unique()[:MAX_ROWS]
    tiles = torch.full((len(classes), COLUMNS, *shown.shape[1:]), GUTTER_GREY, dtype=torch.uint8)
    for row, label in zip(tiles, classes, strict=True):
        first = (labels == label).nonzero()[:COLUMNS, 0]
        row[: len(first)] = shown[first]
    zoom = max(1, TILE_SIDE // max(images.shape[2:]))
    tiles = pad(tiles.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2), [1] * 4, value=GUTTER_GREY)
    pixels = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    png = BytesIO()
    Image.fromarray(pixels.numpy()).save(png, "PNG", optimize=True)
    return png.getvalue()
