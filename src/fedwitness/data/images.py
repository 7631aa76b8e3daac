"""Bringing arrays of any usual layout and scale to uint8 NCHW."""

import logging
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedwitness.errors import InputError

MAX_CHANNELS = 4  # RGBA
LUMA = (0.299, 0.587, 0.114)  # the weights of ITU-R BT.601, which Pillow uses too
ROUNDING_SLACK = 1e-3  # how far float pixels may stray from their range by rounding
# Fractional pixels that peak between 1 and this are more likely normalised than very dark.
DARKEST_FRACTIONAL_PEAK = 32
CHUNK_VALUES = 1 << 22  # converted to float32 at once: 16 MiB
# Grey images are hardly ever so low, and so many times as wide. An ECG has 12 leads.
MOST_LEADS, STRIP_ASPECT = 16, 4

logger = logging.getLogger(__name__)


def are_signals(array: np.ndarray, source: str) -> bool:
    """Whether an array of three axes is N x channels x time, and not grey images."""
    if array.ndim != 3 or array.dtype.kind not in "iuf" or array.dtype == np.uint8 or not array.size:
        return False
    (channels, length), are_pixels = array.shape[1:], array.min() >= 0 and array.max() <= 255
    is_narrow = channels <= MOST_LEADS and length >= (STRIP_ASPECT if are_pixels else 2) * channels
    if found := is_narrow or (not are_pixels and length >= STRIP_ASPECT * channels):
        logger.warning(
            "%s is read as signals, %d x %d, unscaled. If it holds images, set data.signals = false; true "
            "ends this warning.",
            *(source, channels, length),
        )
    return bool(found)


def to_tensor(array: np.ndarray, source: str, signals: bool = False) -> Tensor:
    """Images as uint8 NCHW. A table, which has two axes, and signals are float32."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {array.dtype} values, not numbers.")
    if array.ndim not in (2, 3, 4) or array.size == 0:
        raise InputError(
            f"{source} has shape {array.shape}. Expected images (NHW, NHWC or NCHW) or a table (N x D)."
        )
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise InputError(f"{source} holds NaN or infinite values.")
    if signals:
        if array.ndim != 3:
            raise InputError(f"{source} has shape {array.shape}. Signals are N x channels x time.")
        return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    if array.ndim == 2:
        return _to_table(array, source)
    pixels = _to_bytes(_channels_first(array, source), source)
    if pixels.shape[1] in (2, 4) and pixels[:, -1].min() == 255:
        pixels = pixels[:, :-1]  # an alpha channel that hides nothing
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]))


def _to_table(array: np.ndarray, source: str) -> Tensor:
    side = math.isqrt(array.shape[1])
    if array.dtype == np.uint8 and side >= 8 and side**2 == array.shape[1] and array.max() > 1:
        raise InputError(
            f"{source} could be flattened {side}x{side} images or a table. "
            f"Reshape it to (N, {side}, {side}) for images, or save it as float32 for a table."
        )
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))


def _channels_first(array: np.ndarray, source: str) -> np.ndarray:
    if array.ndim == 3:
        return array[:, None]
    first, last = array.shape[1] <= MAX_CHANNELS, array.shape[3] <= MAX_CHANNELS
    if first and last:
        first, last = array.shape[1] in (1, 3), array.shape[3] in (1, 3)
    if first == last:
        raise InputError(
            f"{source} has shape {array.shape}, so it is not clear which axis holds the channels. "
            f"Expected NCHW or NHWC with at most {MAX_CHANNELS} channels."
        )
    return array if first else array.transpose(0, 3, 1, 2)


def _to_bytes(array: np.ndarray, source: str) -> np.ndarray:
    low, high = float(array.min()), float(array.max())
    unit_scale = high <= 1 + ROUNDING_SLACK
    dim = not unit_scale and high < DARKEST_FRACTIONAL_PEAK and bool((array % 1).any())
    if low < -ROUNDING_SLACK or high > 255 + ROUNDING_SLACK or dim:
        raise InputError(
            f"{source} has pixels from {low:g} to {high:g}. Save images in [0, 1] or 0..255, "
            "and leave any normalisation to the model. For N x channels x time, set data.signals = true."
        )
    if array.dtype == np.uint8 and not unit_scale:
        return array
    pixels = np.empty(array.shape, np.uint8)
    rows = _rows_per_chunk(array.shape[1:])
    for start in range(0, len(array), rows):
        chunk = array[start : start + rows].astype(np.float32)
        pixels[start : start + rows] = np.rint(chunk * 255 if unit_scale else chunk)
    return pixels


def conform(x: Tensor, channels: int | None, size: tuple[int, int] | None, source: str) -> Tensor:
    """Resize uint8 images and convert between grey and colour. None keeps what they have."""
    if channels is None and size is None:
        return x
    if x.ndim != 4:
        found = f"a table of {x.shape[1]} columns" if x.ndim == 2 else "signals"
        raise InputError(f"{source} holds {found}, where images are needed.")
    shape = (channels or x.shape[1], *(size or x.shape[2:]))
    if shape == x.shape[1:]:
        return x
    if shape[0] != x.shape[1] and {shape[0], x.shape[1]} != {1, 3}:
        raise InputError(f"{source} has {x.shape[1]} channels, which cannot be converted to {shape[0]}.")
    result = x.new_empty((len(x), *shape))
    rows = min(_rows_per_chunk(shape), _rows_per_chunk(x.shape[1:]))
    for start in range(0, len(x), rows):
        chunk = x[start : start + rows].float()
        if shape[0] < x.shape[1]:
            chunk = (chunk * torch.tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        if shape[1:] != x.shape[2:]:
            chunk = interpolate(chunk, shape[1:], mode="bilinear", antialias=True)
        result[start : start + rows] = chunk.round().clamp(0, 255)  # grey broadcasts to colour
    return result


def _rows_per_chunk(shape: tuple[int, ...]) -> int:
    return max(1, CHUNK_VALUES // math.prod(shape))
