"""Decode weights that are stored as small integers or float8 beside their scales."""

import json
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.verification.loading.limits import MAX_DIMENSIONS
from fedwitness.verification.loading.stored import Stored, Tensors

_SCALES = ("{name}_scale", "{name}.scale", "{name}._scale", "{name}_scales", "{name}_scale_inv")
_LAYER_SCALES = ("{layer}scale", "{layer}scales")
_FOUR_BIT_STATE = ".quant_state.bitsandbytes__"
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


def dequantised(tensors: Tensors, notes: list[str]) -> Tensors:
    """The tensors with each quantised weight decoded in its place, and its scales taken out."""
    result = dict(tensors)
    for name in tensors:
        if _FOUR_BIT_STATE in name:
            _decode_four_bits(name, result)
            notes.append("dequantised bitsandbytes 4-bit weights")
        elif name.rpartition(".")[2] == "SCB" and _decode_eight_bits(name.removesuffix("SCB"), result):
            notes.append("dequantised bitsandbytes 8-bit weights")
    for name, tensor in list(result.items()):
        if _decode_beside_scale(name, tensor, result):
            is_float = tensor.dtype.is_floating_point
            notes.append("applied float8 scales" if is_float else "dequantised integer weights")
    return result


def _first_present(names: Iterable[str], tensors: Tensors) -> str | None:
    return next((name for name in names if name in tensors), None)


def _decode_beside_scale(name: str, tensor: Stored, tensors: Tensors) -> bool:
    narrow = tensor.dtype.itemsize == 1 or tensor.dtype in (torch.int16, torch.int32)
    if not narrow or tensor.dtype == torch.bool or name.endswith(("zero_point", "zero_points", "_mask")):
        return False
    layer, dot, leaf = name.rpartition(".")
    base = name.removesuffix("._data").removesuffix("_qdata")  # as Quanto and torchao name their integers
    patterns = _SCALES + _LAYER_SCALES if leaf == "weight" else _SCALES
    scale = _first_present((pattern.format(name=base, layer=layer + dot) for pattern in patterns), tensors)
    if scale is None:
        return False
    stem = scale[: scale.rindex("scale")]
    zero_point = _first_present((stem + end for end in ("zero_point", "zero_points", "zp")), tensors)
    tensors[name] = dequantised_later(
        tensor, tensors.pop(scale), tensors.pop(zero_point) if zero_point else None
    )
    return True


def _decode_eight_bits(layer: str, tensors: Tensors) -> bool:
    weight = tensors.get(f"{layer}weight")
    if weight is None or weight.dtype != torch.int8 or weight.ndim != 2:
        return False
    scale = tensors.pop(f"{layer}SCB").mapped(lambda largest: largest / _INT8_MAX)
    tensors.pop(f"{layer}weight_format", None)
    tensors[f"{layer}weight"] = dequantised_later(weight, scale, None, 0)
    return True


def _decode_four_bits(state_name: str, tensors: Tensors) -> None:
    """Decode an nf4 or fp4 weight: each half byte picks one of 16 levels, and each block has a scale."""
    name, description = state_name.partition(_FOUR_BIT_STATE)[0], tensors.pop(state_name)
    if description.size > _MAX_STATE_BYTES:
        raise ValueError("a bitsandbytes state is too long")
    state = json.loads(bytes(description.read().tolist()))
    packed, levels, scales = tensors[name], tensors.pop(f"{name}.quant_map"), tensors.pop(f"{name}.absmax")
    if f"{name}.nested_absmax" in tensors:  # double quantisation: the scales are themselves 8-bit codes
        codes, table = scales, tensors.pop(f"{name}.nested_quant_map")
        outer = tensors.pop(f"{name}.nested_absmax")
        scales = codes.mapped(
            lambda picks: (
                _by_blocks(table.values()[picks.long()], outer.values(), state["nested_blocksize"])
                + float(state["nested_offset"])
            )
        )

    def read() -> Tensor:
        pairs = packed.read().contiguous().view(torch.uint8).flatten().int()
        level = levels.values()
        values = torch.cartesian_prod(level, level)[pairs].flatten()[: weight.size]  # high half first
        return _by_blocks(values, scales.values(), state["blocksize"]).reshape(weight.shape)

    weight = Stored(tuple(state["shape"]), torch.float32, read)
    if (
        weight.ndim > MAX_DIMENSIONS
        or not all(isinstance(n, int) and n > 0 for n in weight.shape)
        or levels.shape != (2**4,)
        or weight.size > 2 * packed.size * packed.dtype.itemsize
    ):
        raise InputError(f"{name} does not fit its bitsandbytes state.")
    tensors[name] = weight


def _by_blocks(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """`values` times one scale for each `block` of them. The last block may be short."""
    if block < 1 or scales.shape != (-(-len(values) // block),):
        raise InputError(_MISFIT)
    return values * scales.repeat_interleave(min(block, len(values)))[: len(values)]
