"""Decode weights that are stored as small integers or float8 beside their scales."""

import json
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.verification.loading.stored import Stored

Decoded = tuple[Sequence[int], Callable[[], Tensor]] | None  # a weight's shape and reader, if its parts fit
_MAX_STATE_BYTES = 4096  # bitsandbytes describes a tensor in about 200 bytes of JSON
_MISFIT = "a quantised tensor does not fit its scale or zero point."
_INT8_MAX = 127  # bitsandbytes maps each row's largest magnitude to this


def dequantise(values: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None = None) -> Tensor:
    """(values - zero_point) * scale, with one scale for the tensor, for each channel or for each block."""
    result = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if zero_point is not None:
        _apply(Tensor.sub_, result, zero_point.float(), axis, values.is_floating_point())
    if values.is_floating_point() and scale.dtype == torch.uint8:  # MXFP8 keeps the scale's exponent alone
        scale = scale.view(torch.float8_e8m0fnu)
    _apply(Tensor.mul_, result, scale.float(), axis, values.is_floating_point())
    return result


def dequantised_later(
    values: Stored, scale: Stored, zero_point: Stored | None, axis: int | None = None
) -> Stored:
    """`dequantise`, put off until the tensor is read."""
    return Stored(
        values.shape,
        torch.float32,
        lambda: dequantise(values.read(), scale.read(), zero_point.read() if zero_point else None, axis),
    )


def _apply(
    operation: Callable[[Tensor, Tensor], Tensor],
    values: Tensor,
    factor: Tensor,
    axis: int | None,
    is_float8: bool,
) -> None:
    """Change each block of `values` in place by its own number of `factor`."""
    if factor.numel() == 1:
        operation(values, factor.reshape(()))
        return
    if factor.ndim == 1 and values.ndim > 1:
        if axis is None:
            axis = 0 if len(factor) == len(values) else 1
        factor = factor.reshape([-1 if d == axis % values.ndim else 1 for d in range(values.ndim)])
    factor = factor.reshape(*factor.shape, *[1] * (values.ndim - factor.ndim))
    if factor.ndim != values.ndim or not factor.numel():
        raise InputError(_MISFIT)
    for dimension, (size, blocks) in enumerate(zip(values.shape, factor.shape, strict=True)):
        block = _block(size, blocks, is_float8)
        if dimension == values.ndim - 1 and block * blocks == size:  # this spares a copy of the full size
            values, factor = values.unflatten(-1, (blocks, block)), factor[..., None]
        elif 1 < blocks < size:
            factor = factor.repeat_interleave(block, dimension).narrow(dimension, 0, size)
    operation(values, factor)


def _block(size: int, blocks: int, is_float8: bool) -> int:
    """The length of each of so many blocks: a power of two if the last is short, as float8's may be."""
    power = 1 << (math.ceil(size / blocks) - 1).bit_length()
    if (is_float8 or size % blocks) and math.ceil(size / power) == blocks:
        return power
    if size % blocks:
        raise InputError(_MISFIT)
    return size // blocks


def beside_scale(values: Stored, scale: Stored, *zero_points: Stored | None) -> Decoded:
    """Integers or float8, one for each weight. The zero point may have any of several names."""
    is_narrow = values.dtype.itemsize == 1 or values.dtype in (torch.int16, torch.int32)
    if not is_narrow or values.dtype == torch.bool:
        return None
    return values.shape, dequantised_later(values, scale, next(filter(None, zero_points), None)).read


def eight_bits(values: Stored, largest: Stored, _layout: Stored | None) -> Decoded:
    """bitsandbytes's int8, with each row's largest magnitude."""
    if values.dtype != torch.int8 or values.ndim != 2:
        return None
    return values.shape, lambda: dequantise(values.read(), largest.values() / _INT8_MAX, None, 0)


def four_bits(
    packed: Stored, about: Stored, levels: Stored, scales: Stored, table: Stored | None, outer: Stored | None
) -> Decoded:
    """bitsandbytes's nf4 or fp4: each half byte picks one of 16 levels, and each block has a scale."""
    if about.size > _MAX_STATE_BYTES or levels.shape != (2**4,):
        return None
    state = json.loads(bytes(about.read().tolist()))

    def read() -> Tensor:
        steps, level = scales.values(), levels.values()
        if table and outer:  # double quantisation: the scales are themselves 8-bit codes
            steps = _by_blocks(table.values()[steps.long()], outer.values(), state["nested_blocksize"])
            steps += float(state["nested_offset"])
        pairs = packed.read().contiguous().view(torch.uint8).flatten().int()
        values = torch.cartesian_prod(level, level)[pairs].flatten()  # high half first
        return _by_blocks(values[: math.prod(state["shape"])], steps, state["blocksize"]).view(state["shape"])

    return state["shape"], read


def _by_blocks(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """`values` times one scale for each `block` of them. The last block may be short."""
    if block < 1 or scales.shape != (-(-len(values) // block),):
        raise InputError(_MISFIT)
    return values * scales.repeat_interleave(min(block, len(values)))[: len(values)]
