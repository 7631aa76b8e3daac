"""Decode weights that are packed several to a word, as MLX, compressed-tensors, GPTQ and AWQ keep them.

The tensors alone tell each layout and width. A leak may lack its config.json, or have a false one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedwitness.phrases import listed
from fedwitness.tensors import as_real
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.quantised import dequantise, dequantised
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import Contents

_Decoded = (
    tuple[tuple[int, ...], Callable[[], Tensor]] | None
)  # a weight's shape and reader, if the parts fit
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight outputs in their order
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # the sizes of a four-bit float, whose top bit is its sign
_MLX_GROUPS = (32, 64, 128)


def _codes(words: Tensor, bits: int) -> Tensor:
    """The last axis read as one stream of bits, the lowest first, and cut into unsigned codes."""
    data, width = words.contiguous().view(torch.uint8), math.lcm(bits, 8) // 8
    if width > 1:  # codes straddle bytes, so each run of `width` bytes becomes one integer
        runs = pad(data, (0, -data.shape[-1] % width)).unflatten(-1, (-1, width))
        data = pad(runs, (0, 8 - width)).view(torch.int64)[..., 0]
    codes = [(data >> shift).to(torch.uint8) & (2**bits - 1) for shift in range(0, 8 * width, bits)]
    return torch.stack(codes, -1).flatten(-2)


def _bits(words: Stored, axis: int = -1) -> int:
    return words.shape[axis] * words.dtype.itemsize * 8


def _in_groups(codes: Tensor, scales: Tensor, zeros: Tensor, group_of: Stored | None) -> Tensor:
    """The weight. Under activation order, `group_of` gives each column its group."""
    if group_of:
        columns = group_of.read().long()
        codes = codes[..., : len(columns)]
        if not columns.equal(torch.arange(len(columns)) * scales.shape[-1] // len(columns)):
            scales, zeros = scales[..., columns], zeros.expand_as(scales)[..., columns]
    return dequantise(codes, scales, zeros)


def _gptq(words: Stored, scales: Stored, zeros: Stored, group_of: Stored | None) -> _Decoded:
    """The inputs are packed down the columns of (inputs, outputs), and the zeros along the outputs."""
    outputs = scales.shape[1]
    bits = _bits(zeros) // outputs
    if (
        words.shape[1:] != (outputs,)
        or len({zeros.shape[0], scales.shape[0]}) > 1
        or bits not in (2, 3, 4, 8)
    ):
        return None

    def read() -> Tensor:
        codes, points = _codes(words.read().T, bits), _codes(zeros.read(), bits)[:, :outputs].T
        # The first version of the format stores each zero less one. Symmetric zeros show which this is, and
        # otherwise the mean does: a layer's is nearer to 0 than half a step.
        middle = 2 ** (bits - 1)
        excess = float(codes.sum()) / codes.numel() - float(points.float().mean())
        is_first = points.eq(middle - 1).all() or (excess > 0.5 and points.ne(middle).any())
        return _in_groups(codes, scales.read().T, (points + int(is_first)) & (2**bits - 1), group_of)

    return (outputs, group_of.size if group_of else _bits(words, 0) // bits), read


def _awq(words: Stored, scales: Stored, zeros: Stored) -> _Decoded:
    """The GEMM layout: weights and zeros alike are packed along the outputs, eight to a word."""
    if not _bits(words) == _bits(zeros) == 4 * scales.shape[1] or words.ndim != 2:
        return None

    def by_output(packed: Stored) -> Tensor:
        return _codes(packed.read(), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    shape = scales.shape[1], words.shape[0]
    return shape, lambda: dequantise(by_output(words), scales.read().T, by_output(zeros))


def _compressed_tensors(
    words: Stored, scales: Stored, size: Stored, zeros: Stored | None, group_of: Stored | None
) -> _Decoded:
    """Signed codes, raised by half their range. The zeros are packed down their columns."""
    if size.shape != (words.ndim,) or (columns := int(size.read()[-1])) < 1:
        return None
    if not 1 <= (bits := _bits(words) // columns) <= 8:
        return None

    def read() -> Tensor:
        points = torch.tensor(2 ** (bits - 1))
        if zeros and zeros.dtype == torch.int32:
            points = _codes(zeros.read().mT, bits)[..., : words.shape[-2]].mT
        elif zeros:  # one for the whole tensor is not packed
            points = points + zeros.values()
        return _in_groups(_codes(words.read(), bits)[..., :columns], scales.read(), points, group_of)

    return (*words.shape[:-1], columns), read


def _mlx(words: Stored, scales: Stored, biases: Stored) -> _Decoded:
    """Each value is its code times a scale, plus a bias.

    Four bits in groups of 64 have the shapes of eight in groups of 32. But a bias is one end of its group's
    range, which is about 2^(bits - 1) steps from zero.
    """
    widths = [bits for bits in range(1, 9) if _bits(words) / bits / scales.shape[-1] in _MLX_GROUPS]
    if words.dtype != torch.uint32 or biases.shape != scales.shape or not widths:
        return None
    steps = float(
        (biases.values() / scales.values()).abs().log2().nan_to_num(math.nan, math.nan, math.nan).nanmedian()
    )
    bits = min(widths, key=lambda bits: abs(bits - 1 - steps))

    def read() -> Tensor:
        weight = dequantise(_codes(words.read(), bits), scales.read(), None)
        return weight.unflatten(-1, (scales.shape[-1], -1)).add_(biases.values()[..., None]).flatten(-2)

    return (*words.shape[:-1], _bits(words) // bits), read


def _small_floats(
    words: Stored, scales: Stored, factor: Stored | None = None, divisor: Stored | None = None
) -> _Decoded:
    """NVFP4, with a float8 scale for 16 values; MXFP4 and MXFP8, with a power of two for 32."""
    rows = scales.shape[:-1]
    block = words.size * words.dtype.itemsize / scales.size  # in bytes
    is_packed = words.dtype in (torch.uint8, torch.uint32) and words.shape[: len(rows)] == rows
    if not is_packed or scales.dtype.itemsize > 1 or block not in (8, 16, 32):
        return None

    def read() -> Tensor:
        data = words.read().contiguous().view(torch.uint8).reshape(*rows, -1)
        levels = torch.cat([_E2M1, -_E2M1])
        values = data.view(torch.float8_e4m3fn) if block == 32 else levels[_codes(data, 4).int()]
        steps = scales.read().view(torch.float8_e4m3fn if block == 8 else torch.float8_e8m0fnu).float()
        steps = steps * (factor.values() if factor else 1) / (divisor.values() if divisor else 1)
        return dequantise(values, steps, None)

    return (*rows, scales.shape[-1] * (16 if block == 8 else 32)), read


class _Layout(NamedTuple):
    label: str
    decode: Callable[..., _Decoded]
    leaves: tuple[str, ...]  # the ends of the names of the packed words, and of what they need
    optional: tuple[str, ...] = ()


_GLOBAL_SCALES = (
    "weight_scale_2",
    "weight_global_scale",
)  # of NVIDIA's Model Optimizer, and compressed-tensors
_LAYOUTS = (
    _Layout("GPTQ", _gptq, ("qweight", "scales", "qzeros"), ("g_idx",)),
    _Layout("AWQ", _awq, ("qweight", "scales", "qzeros")),
    _Layout("MLX", _mlx, ("weight", "scales", "biases")),
    _Layout("MLX", _small_floats, ("weight", "scales")),
    _Layout("MXFP4", _small_floats, ("blocks", "scales")),
    _Layout("NVFP4", _small_floats, ("weight", "weight_scale"), _GLOBAL_SCALES),
    _Layout("compressed-tensors", _small_floats, ("weight_packed", "weight_scale"), _GLOBAL_SCALES),
    _Layout(
        "compressed-tensors",
        _compressed_tensors,
        ("weight_packed", "weight_scale", "weight_shape"),
        ("weight_zero_point", "weight_g_idx"),
    ),
)


def unpack(contents: Contents, budget: Budget) -> None:
    """Replace each packed, quantised or complex weight by a real tensor, decoded when it is read."""
    _unpack_words(contents, budget)
    plain = dequantised(contents.tensors, contents.notes)
    contents.tensors = {name: _as_pairs(t) if t.dtype.is_complex else t for name, t in plain.items()}


def _as_pairs(tensor: Stored) -> Stored:
    return Stored((*tensor.shape, 2), tensor.dtype.to_real(), lambda: as_real(tensor.read()))


def _unpack_words(contents: Contents, budget: Budget) -> None:
    tensors, weights, used = contents.tensors, dict[str, tuple[str, Stored]](), set[str]()
    for name, words in tensors.items():
        for layout in _LAYOUTS if words.ndim > 1 and not words.dtype.is_floating_point else ():
            stem = name.removesuffix(layout.leaves[0])
            names = [stem + leaf for leaf in (*layout.leaves, *layout.optional)]
            parts = [part if (part := tensors.get(each)) and part.size else None for each in names]
            if names[0] == name and all(parts[: len(layout.leaves)]) and (decoded := layout.decode(*parts)):
                budget.pay_for(decoded[0])
                own = name if f"{stem}weight" in tensors else f"{stem}weight"
                weights[name] = own, Stored(decoded[0], torch.float32, decoded[1])
                used.update(names)
                contents.notes.append(f"unpacked {layout.label} weights")
                break
    kept: Tensors = {name: tensor for name, tensor in tensors.items() if name in weights or name not in used}
    contents.tensors = dict(weights.get(name, (name, tensor)) for name, tensor in kept.items())
    if unknown := [
        name for name in kept if name.endswith(("qweight", "weight_packed")) and name not in weights
    ]:
        contents.notes.append(f"left out weights that are packed in an unknown way: {listed(unknown, 4)}")
