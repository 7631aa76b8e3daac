"""Writes layers.safetensors: one layer as each library packs it, and what that library decodes it to.

The tests need none of the libraries. To run this, install mlx[cpu], compressed-tensors, gptqmodel, autoawq
and nvidia-modelopt in an environment of their own. The file's metadata has the versions that wrote it.
"""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

LIBRARIES = ("mlx", "compressed-tensors", "gptqmodel", "autoawq", "nvidia-modelopt", "transformers")


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def by_mlx(weight, **options):
    import mlx.core as mx

    parts = mx.quantize(mx.array(weight.numpy()), **options)
    values = torch.tensor(np.array(mx.dequantize(*parts, **options).astype(mx.float32)))
    return dict(
        zip(("weight", "scales", "biases"), (torch.tensor(np.array(p)) for p in parts), strict=False)
    ), values


def by_compressed_tensors(weight, preset=None, **options):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = (
        q.QuantizationScheme(targets=["Linear"], weights=q.preset_name_to_scheme(preset, ["Linear"]).weights)
        if preset
        else q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**options))
    )
    layer = linear(weight)
    q.initialize_module_for_quantization(layer, scheme)
    layer.quantization_status = q.QuantizationStatus.FROZEN
    groups, overall = weight.reshape(*layer.weight_scale.shape, -1), None
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
    layer.weight_scale.data, layer.weight_zero_point.data = scales.view(groups.shape[:-1]), zeros
    compress_module(layer)
    packed = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    return packed, layer.weight.data


def ranges(weight, group_of, bits, symmetric=False):
    """Scales and zeros as (outputs, groups), from each group's least and greatest value."""
    groups = [weight[:, group_of == group] for group in group_of.unique()]
    low, high = (torch.stack([end(each, 1) for each in groups], 1) for end in (torch.amin, torch.amax))
    scales = (2 * torch.maximum(-low, high) if symmetric else high - low) / (2**bits - 2)
    return scales, torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).ceil()


def by_gptqmodel(weight, bits, first_version, symmetric=False, act_order=False, group=32):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    outputs, inputs = weight.shape
    group_of = ((torch.randperm(inputs) if act_order else torch.arange(inputs)) // group).int()
    sizes = {"bits": bits, "group_size": group, "in_features": inputs, "out_features": outputs}
    layer = TorchLinear(**sizes, sym=symmetric, desc_act=act_order, bias=False, register_buffers=True)
    layer.pack_original(linear(weight), *ranges(weight, group_of, bits, symmetric), group_of)
    layer._init_wf_unsqueeze_buffers()
    values = super(TorchLinear, layer).dequantize_weight().T
    if first_version:
        with torch.inference_mode():
            convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}, values


def by_autoawq(weight, group=32):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = ranges(weight, torch.arange(weight.shape[1]) // group, 4)
    layer = WQLinear_GEMM.from_linear(linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group).T


def by_model_optimizer(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}, values


def as_gpt_oss(weight):
    """Two experts. transformers packs only on a GPU, so MLX's bytes are given to its decoder."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, _ = by_mlx(weight, mode="mxfp4")
    scales = packed["scales"].unflatten(0, (2, -1))
    blocks = packed["weight"].view(torch.uint8).view(*scales.shape, -1)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return {"proj_blocks": blocks, "proj_scales": scales}, values


WRITERS = {
    **{
        f"mlx-{bits}-bits-by-{group}": partial(by_mlx, bits=bits, group_size=group)
        for bits, group in ((2, 128), (3, 64), (4, 32), (4, 64), (5, 64), (6, 32), (8, 32))
    },
    **{f"mlx-{mode}": partial(by_mlx, mode=mode) for mode in ("mxfp4", "mxfp8", "nvfp4")},
    **{
        f"compressed-tensors-{preset}": partial(by_compressed_tensors, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    },
    "compressed-tensors-3-bits": partial(by_compressed_tensors, num_bits=3, symmetric=False, group_size=32),
    "compressed-tensors-one-scale": partial(
        by_compressed_tensors, num_bits=4, symmetric=False, strategy="tensor"
    ),
    **{f"gptq-v1-{bits}-bits": partial(by_gptqmodel, bits=bits, first_version=True) for bits in (2, 3, 4, 8)},
    "gptq-v2": partial(by_gptqmodel, bits=4, first_version=False),
    "gptq-v1-symmetric": partial(by_gptqmodel, bits=8, first_version=True, symmetric=True),
    "gptq-v2-symmetric": partial(by_gptqmodel, bits=4, first_version=False, symmetric=True),
    "gptq-act-order": partial(by_gptqmodel, bits=4, first_version=True, act_order=True),
    "awq": by_autoawq,
    "model-optimizer": by_model_optimizer,
    "gpt-oss": as_gpt_oss,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    weight, inputs = 0.02 * torch.randn(32, 128), torch.randn(128, 2)
    weight -= weight.mean()  # as nearly as a layer of real size is
    tensors = {"inputs": inputs}
    for case, write in WRITERS.items():
        packed, values = write(weight)
        assert (values.reshape(weight.shape) - weight).norm() < 0.7 * weight.norm(), case
        tensors |= {f"{case}.{name}": part.contiguous().clone() for name, part in packed.items()}
        tensors[f"outputs of {case}"] = values.float() @ inputs
    save_file(tensors, Path(__file__).with_name("layers.safetensors"), {n: version(n) for n in LIBRARIES})
