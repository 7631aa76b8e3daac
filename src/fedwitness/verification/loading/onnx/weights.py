"""The real tensors that a graph's operators are given, in the order of their use."""

from collections.abc import Iterator

from onnx import NodeProto
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.verification.loading.onnx.graph import Graph, attributes
from fedwitness.verification.loading.quantised import dequantise

# For each operator that takes integer weights, the places among its inputs of each weight, its scale and its
# zero point.
_INTEGERS = {
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((3, 4, 5),)),
    "DynamicQuantizeMatMul": ((1, 2, 3),),
    "MatMulIntegerToFloat": ((1, 3, 5),),
    "DynamicQuantizeLSTM": ((1, 8, 9), (2, 10, 11)),
}
_INTEGER_BIASES = {"QLinearConv": 8, "QGemm": 6}  # their scale is the input's times the weight's
_RECURRENT, _BOTH_BIASES = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), 3
_BLOCKED = "com.microsoft.nchwc"
_BLOCKS = (8, 16)  # channels: for AVX2, and for AVX-512 or ARM. The file does not say which.


def weights_in(graph: Graph) -> tuple[State, set[str]]:
    """The tensors, under their initialisers' names, and the operators whose weights could not be decoded."""
    found: State = {}
    seen, unknown = set(), set()
    for node in graph.operators:
        for at, name in enumerate(node.input):
            if name in seen or (tensor := graph.input(node, at)) is None or not tensor.ndim:
                continue
            seen.add(name)
            decoded = list(_decoded(graph, node, at, tensor))
            if not decoded and node.domain and tensor.ndim > 1 and node.op_type not in _INTEGERS:
                unknown.add(node.op_type)
            for part, each in decoded:
                graph.budget.pay_for(each.shape)
                own = graph.origin(name).removesuffix("_quantized") + part
                found[f"{len(seen)}.{own}" if own in found else own] = each
    return found, unknown


def _decoded(graph: Graph, node: NodeProto, at: int, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    by_columns = ("MatMul" in node.op_type or "Gemm" in node.op_type) and not attributes(node).get("transB")
    if not tensor.is_floating_point():
        scale, zero_point = _scaling(graph, node, at)
        if scale is None:
            return
        graph.saw_quantised = True
        if node.op_type in _RECURRENT:  # a scale for each direction and column
            tensor, scale = tensor.mT, scale.reshape(len(tensor), -1)
            zero_point = None if zero_point is None else zero_point.reshape(scale.shape)
        tensor = dequantise(tensor, scale, zero_point, int(by_columns))
    if node.op_type in _RECURRENT and at == _BOTH_BIASES:
        yield from zip((".input", ".state"), tensor.chunk(2, -1), strict=False)
    elif (node.domain, node.op_type, at) == (_BLOCKED, "Conv", 1):
        yield from ((f".{size}", _unblocked(tensor, size)) for size in _BLOCKS if not len(tensor) % size)
    elif (node.domain, node.op_type, at) == (_BLOCKED, "Conv", 2):
        yield "", _trimmed(tensor, 0)
    else:
        yield "", tensor.T if by_columns and tensor.ndim == 2 else tensor


def _scaling(graph: Graph, node: NodeProto, at: int) -> tuple[Tensor | None, Tensor | None]:
    """The scale and zero point of an operator's integer input, if it has them."""
    for weight, scale, zero_point in _INTEGERS.get(node.op_type, ()):
        if at == weight:
            return graph.input(node, scale), graph.input(node, zero_point)
        factors = graph.input(node, 1), graph.input(node, scale)
        if at == _INTEGER_BIASES.get(node.op_type) and factors[0] is not None and factors[1] is not None:
            return factors[0].reshape(()) * factors[1], None
    stem = node.input[at].removesuffix("_quantized")  # a later node applies them, under these names
    return graph.constants.get(f"{stem}_scale"), graph.constants.get(f"{stem}_zero_point")


def _unblocked(weight: Tensor, block: int) -> Tensor:
    """Undo ONNX Runtime's order for vector registers, which pads the channels with zeros to whole blocks."""
    outputs, inputs = weight.shape[:2]
    together = 1 if inputs % block else block  # a few input channels, as an image's, are not put in blocks
    blocked = weight.reshape(outputs // block, inputs // together, -1, together, block)
    return _trimmed(_trimmed(blocked.permute(0, 4, 1, 3, 2).reshape(weight.shape), 0), 1)


def _trimmed(tensor: Tensor, axis: int) -> Tensor:
    used = tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1).any(1).nonzero()
    return tensor.narrow(axis, 0, int(used[-1]) + 1) if len(used) else tensor
