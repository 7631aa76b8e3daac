"""The PyTorch layer that each ONNX operator stands for, and its name."""

from typing import NamedTuple

import torch
from onnx import NodeProto
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.limits import MAX_NAME
from fedwitness.verification.loading.onnx.graph import Graph, attributes, input_name
from fedwitness.verification.loading.onnx.recurrent import GATES, recurrent_layer, stacked
from fedwitness.verification.loading.quantised import dequantise


class _Inputs(NamedTuple):
    """Positions among an operator's inputs."""

    weight: int
    bias: int | None = None
    scale: int | None = None
    zero_point: int | None = None


PRODUCTS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm"), _Inputs(1, 2)),
    "MatMulInteger": _Inputs(1, zero_point=3),
    "QLinearMatMul": _Inputs(3, None, 4, 5),
    "QGemm": _Inputs(3, 6, 4, 5),
    "DynamicQuantizeMatMul": _Inputs(1, 4, 2, 3),
    "MatMulIntegerToFloat": _Inputs(1, 6, 3, 5),
}
_WEIGHTED = PRODUCTS | {
    **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose"), _Inputs(1, 2)),
    "ConvInteger": _Inputs(1, zero_point=3),
    "QLinearConv": _Inputs(3, 8, 4, 5),
    "Gather": _Inputs(0),
}
_PER_CHANNEL = {
    "BatchNormalization": {"weight": 1, "bias": 2, "running_mean": 3, "running_var": 4},
    "LayerNormalization": {"weight": 1, "bias": 2},
    "GroupNormalization": {"weight": 1, "bias": 2},
    "SkipLayerNormalization": {"weight": 2, "bias": 3},
    "PRelu": {"weight": 1},
}
_BEFORE_BIAS = ("Cast", "QuantizeLinear", "DequantizeLinear")
_STEPS_TO_BIAS = 4  # the sum itself, and the most that quantisers put before it


class _Layer(NamedTuple):
    tensors: State
    weight_name: str = ""
    bias_name: str = ""


def layers_in(graph: Graph, blueprint: Blueprint) -> dict[str, tuple[str, State]]:
    """Each layer's operator and tensors, in the order of use, by what their names start with."""
    layers: dict[str, tuple[str, State]] = {}
    seen, last_scope = set(), ""
    for position, node in enumerate(graph.nodes):
        layer = _layer(graph, node)
        if layer is None or (key := (node.op_type, layer.weight_name, layer.bias_name)) in seen:
            continue
        seen.add(key)
        graph.budget.tensors.spend()
        scope = _scope(node)
        if node.op_type in GATES and layers and scope == last_scope:
            _, below = layers[next(reversed(layers))]
            if above := stacked(layer.tensors, below, blueprint.leaves):
                below |= above
                continue
        stem, last_scope = _stem(graph, layer) or scope, scope
        layers[stem if stem and stem not in layers else f"node{position}."] = node.op_type, layer.tensors
    return layers


def _layer(graph: Graph, node: NodeProto) -> _Layer | None:
    if node.op_type in _WEIGHTED:
        return _weighted(graph, node, _WEIGHTED[node.op_type])
    if node.op_type in GATES:
        tensors = recurrent_layer(graph, node)
        return _Layer(tensors, input_name(node, 1)) if tensors else None
    if node.op_type == "Mul":
        return _scale_and_shift(graph, node)
    positions = _PER_CHANNEL.get(node.op_type, {})
    found = {leaf: t.flatten() for leaf, at in positions.items() if (t := graph.take(node, at)) is not None}
    names = (input_name(node, positions.get(leaf)) for leaf in ("weight", "bias"))
    return _Layer(found, *names) if found else None


def _weighted(graph: Graph, node: NodeProto, at: _Inputs) -> _Layer | None:
    weight, source = graph.input(node, at.weight), input_name(node, at.weight)
    if weight is None or weight.ndim < 2 or (node.op_type == "Gather" and weight.ndim > 2):
        return None
    graph.take(node, at.weight)
    options, bias, bias_name = attributes(node), graph.take(node, at.bias), input_name(node, at.bias)
    by_columns = node.op_type in PRODUCTS and not options.get("transB")
    scale, zero_point = graph.input(node, at.scale), graph.input(node, at.zero_point)
    if at.scale is None and not weight.is_floating_point():  # a later node applies them, under these names
        stem = source.removesuffix("_quantized")
        scale, zero_point = graph.constants.get(f"{stem}_scale"), graph.constants.get(f"{stem}_zero_point")
    if scale is not None:
        graph.saw_quantised = True
        weight = dequantise(weight, scale, zero_point, int(by_columns))
        if bias is not None and not bias.is_floating_point() and (step := graph.input(node, 1)) is not None:
            bias = dequantise(bias, scale * step.reshape(()), None)
    weight = weight.transpose(-1, -2) if by_columns else weight
    if "alpha" in options:
        weight = weight * float(options["alpha"])
    if bias is not None:
        bias = bias.flatten() * float(options.get("beta", 1))
    elif node.op_type != "Gather":
        bias, bias_name = _added_bias(graph, node, len(weight))
        if bias is None and node.op_type in ("Conv", "Gemm"):
            bias = torch.zeros(len(weight))  # exporters leave out a bias of zeros
    return _Layer({"weight": weight} if bias is None else {"weight": weight, "bias": bias}, source, bias_name)


def _scale_and_shift(graph: Graph, node: NodeProto) -> _Layer | None:
    """GroupNorm's parameters, which exporters apply as a product and a sum."""
    scale = graph.input(node, 1)
    if scale is None or not scale.ndim or scale.numel() != max(*scale.shape, 2):
        return None
    shift, shift_name = _added_bias(graph, node, scale.numel())
    if shift is None:
        return None
    graph.take(node, 1)
    return _Layer({"weight": scale.flatten(), "bias": shift}, node.input[1], shift_name)


def _added_bias(graph: Graph, node: NodeProto, width: int) -> tuple[Tensor | None, str]:
    """The bias of a layer that was exported as a product followed by a sum, and its name."""
    skipped = (*_BEFORE_BIAS, "Mul") if node.op_type.endswith("Integer") else _BEFORE_BIAS
    for _ in range(_STEPS_TO_BIAS):
        following = graph.consumers[node.output[0]]
        if len(following) != 1:
            break
        node = following[0]
        for position in {"Add": (0, 1), "SkipLayerNormalization": (4,), "BiasGelu": (1,)}.get(
            node.op_type, ()
        ):
            if (term := graph.input(node, position)) is not None and term.numel() == width:
                graph.take(node, position)
                return term.flatten(), node.input[position]
        if node.op_type not in skipped:
            break
    return None, ""


def _stem(graph: Graph, layer: _Layer) -> str:
    """From a parameter's name. A transposed weight loses its name, but its bias does not."""
    weight = graph.origin(layer.weight_name).removesuffix("_quantized").removesuffix("_Transposed")
    bias = graph.origin(layer.bias_name)
    if weight.endswith(".weight"):
        return weight.removesuffix("weight")
    return bias.removesuffix("bias") if bias.endswith((".bias", ".in_proj_bias")) else ""


def _scope(node: NodeProto) -> str:
    """The module's name and a dot, from a node's name such as /layer1/layer1.0/conv1/Conv."""
    scopes = str(node.name)[:MAX_NAME].removesuffix("/MatMulAddFusion").split("/")[1:-1]
    inner = [*scopes[1:], ""]
    return "".join(f"{s}." for s, next_ in zip(scopes, inner, strict=False) if not next_.startswith(f"{s}."))
