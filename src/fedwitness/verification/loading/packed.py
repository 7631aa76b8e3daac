"""Find a file's quantised weights, and decode those that are packed several to a word.

The tensors alone tell each layout and width. A leak may lack its config.json, or have a false one.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedwitness.phrases import listed
from fedwitness.tensors import as_real
from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.quantised import Decoded, beside_scale, dequantise, eight_bits, four_bits
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import Contents

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight outputs in their order
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # the sizes of a four-bit float, whose top bit is its sign
_VOTERS = 9  # layers that tell GPTQ's version: at 8 bits, up to a fifth of a real model's mislead
_PACKED_NAME = re.compile(r"(qweight|weight_packed|weight\._data|_weight_qdata)$")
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
            index = columns.expand_as(codes)
            scales, zeros = (each.float().expand_as(scales).gather(-1, index) for each in (scales, zeros))
    return dequantise(codes, scales, zeros)


class _Gptq:
    """Decodes one file's layers: (inputs, outputs) packed down its columns, and zeros along their rows."""

    def __init__(self) -> None:
        self._unpackers: list[tuple[int, Callable[[], tuple[Tensor, Tensor]]]] = []

    def __call__(self, words: Stored, scales: Stored, zeros: Stored, group_of: Stored | None) -> Decoded:
        if not words.ndim == zeros.ndim == 2 or scales.shape != (zeros.shape[0], outputs := words.shape[1]):
            return None
        if (bits := _bits(zeros) // outputs) not in (2, 3, 4, 8):
            return None

        def unpacked() -> tuple[Tensor, Tensor]:
            return _codes(words.read().T, bits), _codes(zeros.read(), bits)[:, :outputs].T

        def read() -> Tensor:
            codes, points = unpacked()
            return _in_groups(codes, scales.read().T, (points + self._shortfall) & (2**bits - 1), group_of)

        self._unpackers.append((bits, unpacked))
        return (outputs, group_of.size if group_of else _bits(words, 0) // bits), read

    @cached_property
    def _shortfall(self) -> int:
        """1 in the format's first version, which stores each zero less one, and 0 in the second.

        Symmetric zeros show which it is. Otherwise the means do: most layers' lie within half a step of 0.
        """
        votes = []
        for bits, unpacked in self._unpackers[:_VOTERS]:
            codes, points = unpacked()
            mean = 2 ** (bits - 1) if points.min() == points.max() else codes.float().mean()
            votes.append(float(mean - points.float().mean()))
        return int(median(votes) > 0.5)


def _awq(words: Stored, scales: Stored, zeros: Stored) -> Decoded:
    """The GEMM layout: weights and zeros alike are packed along the outputs, eight to a word."""
    if not words.ndim == scales.ndim == zeros.ndim == 2 or {_bits(words), _bits(zeros)} != {
        4 * scales.shape[1]
    }:
        return None

    def by_output(packed: Stored) -> Tensor:
        rows = packed.read().T.contiguous()
        return torch.stack([(rows >> 4 * place).to(torch.uint8) & 15 for place in _AWQ_PLACES], 1).flatten(
            0, 1
        )

    shape = scales.shape[1], words.shape[0]
    return shape, lambda: dequantise(by_output(words), scales.read().T, by_output(zeros))


def _compressed_tensors(
    words: Stored, scales: Stored, size: Stored, zeros: Stored | None, group_of: Stored | None
) -> Decoded:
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


def _mlx(words: Stored, scales: Stored, biases: Stored) -> Decoded:
    """Each value is its code times a scale, plus a bias.

    Four bits in groups of 64 have the shapes of eight in groups of 32. But a bias is one end of its group's
    range, which is about 2^(bits - 1) steps from zero.
    """
    if (
        words.dtype != torch.uint32
        or not scales.size
        or not words.shape[:-1] == scales.shape[:-1] == biases.shape[:-1]
    ):
        return None
    if not (
        widths := [bits for bits in range(1, 9) if _bits(words) / bits / scales.shape[-1] in _MLX_GROUPS]
    ):
        return None
    ratios = (biases.values() / scales.values()).abs()
    steps = float(ratios[ratios > 0].log2().nanmedian())  # a pruned group tells nothing
    bits = min(widths, key=lambda bits: abs(bits - 1 - steps))

    def read() -> Tensor:
        weight = dequantise(_codes(words.read(), bits), scales.read(), None)
        return weight.unflatten(-1, (scales.shape[-1], -1)).add_(biases.values()[..., None]).flatten(-2)

    return (*words.shape[:-1], _bits(words) // bits), read


def _small_floats(
    words: Stored, scales: Stored, factor: Stored | None = None, divisor: Stored | None = None
) -> Decoded:
    """NVFP4, with a float8 scale for 16 values; MXFP4 and MXFP8, with a power of two for 32."""
    rows = scales.shape[:-1]
    block = words.size * words.dtype.itemsize / max(scales.size, 1)  # in bytes
    is_packed = words.dtype in (torch.uint8, torch.uint32) and words.shape[: len(rows)] == rows
    if not (rows and is_packed) or scales.dtype.itemsize > 1 or block not in (8, 16, 32):
        return None

    def read() -> Tensor:
        data = words.read().contiguous().view(torch.uint8).reshape(*rows, -1)
        values = data.view(torch.float8_e4m3fn)
        if block < 32:  # each byte picks a pair of values, which is copied as one number
            pairs = torch.cat([_E2M1, -_E2M1])[_codes(torch.arange(256).byte(), 4).int()].view(torch.int64)
            values = pairs.index_select(0, data.flatten().int()).view(torch.float32).view(*rows, -1)
        steps = scales.read().view(torch.float8_e4m3fn if block == 8 else torch.float8_e8m0fnu).float()
        steps = steps * (factor.values() if factor else 1) / (divisor.values() if divisor else 1)
        return dequantise(values, steps, None)

    return (*rows, scales.shape[-1] * (16 if block == 8 else 32)), read


class _Layout(NamedTuple):
    label: str
    decode: Callable[..., Decoded]
    leaves: tuple[str, ...]  # the ends of the names of the values, and of what they need
    optional: tuple[str, ...] = ()


def _layouts() -> Iterator[_Layout]:
    """Every layout, for one file. The first that fits a tensor is taken."""
    yield _Layout("GPTQ", _Gptq(), ("qweight", "scales", "qzeros"), ("g_idx",))
    yield _Layout("AWQ", _awq, ("qweight", "scales", "qzeros"))
    yield _Layout("MLX", _mlx, ("weight", "scales", "biases"))
    for values, scale in (("weight", "scales"), ("blocks", "scales"), ("", "_scale"), ("_packed", "_scale")):
        yield _Layout("FP4 or MXFP8", _small_floats, (values, scale), ("_scale_2", "_global_scale"))
    yield _Layout(
        "compressed-tensors", _compressed_tensors, ("_packed", "_scale", "_shape"), ("_zero_point", "_g_idx")
    )
    yield _Layout("bitsandbytes 8-bit", eight_bits, ("weight", "SCB"), ("weight_format",))
    for kind in ("nf4", "fp4"):
        leaves = "", f".quant_state.bitsandbytes__{kind}", ".quant_map", ".absmax"
        yield _Layout("bitsandbytes 4-bit", four_bits, leaves, (".nested_quant_map", ".nested_absmax"))
    # The last two are Quanto's and torchao's.
    for values, joint in (("", "_"), ("", "."), ("", "._"), ("weight", ""), ("_data", "_"), ("qdata", "")):
        zero_points = tuple(joint + end for end in ("zero_point", "zero_points", "zp"))
        for scale in ("scale", "scales", "scale_inv"):
            yield _Layout("integer or float8", beside_scale, (values, joint + scale), zero_points)


def unpack(contents: Contents, budget: Budget) -> None:
    """Replace each packed, quantised or complex weight by a real tensor, decoded when it is read."""
    tensors, layouts, used = contents.tensors, list(_layouts()), set[str]()
    real: Tensors = {}
    for name, tensor in tensors.items():
        for label, decode, leaves, optional in layouts if tensor.size else ():
            stem = name.removesuffix(leaves[0])
            if not name.endswith(leaves[0]) or any(stem + leaf not in tensors for leaf in leaves[1:]):
                continue
            if decoded := decode(*(tensors.get(stem + leaf) for leaf in leaves + optional)):
                tensor = Stored(checked_shape(decoded[0], budget), torch.float32, decoded[1])
                used.update(stem + leaf for leaf in leaves[1:] + optional)
                contents.notes.append(f"dequantised {label} weights")
                name = name if (usual := _PACKED_NAME.sub("weight", name)) in tensors else usual
                break
        real[name] = _as_pairs(tensor) if tensor.dtype.is_complex else tensor
    contents.tensors = {name: tensor for name, tensor in real.items() if name not in used}
    if unknown := [n for n, t in real.items() if _PACKED_NAME.search(n) and not t.dtype.is_floating_point]:
        contents.notes.append(f"left out weights that are packed in an unknown way: {listed(unknown, 4)}")


def _as_pairs(tensor: Stored) -> Stored:
    return Stored((*tensor.shape, 2), tensor.dtype.to_real(), lambda: as_real(tensor.read()))
