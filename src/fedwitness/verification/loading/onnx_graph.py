"""Read the weights out of an ONNX graph, in PyTorch's layout. The graph is parsed, never run."""

import io
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from fedwitness.errors import InputError
from fedwitness.tensors import State
from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.blobs import Blob
from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_DEPTH, MAX_NAME, Budget
from fedwitness.verification.loading.quantised import dequantise
from fedwitness.verification.loading.stored import Stored
from fedwitness.verification.loading.tree import Contents, flatten

# For each operator, the positions among its inputs of the weight, its scale, its zero point and the bias.
_WEIGHTED: dict[str, tuple[int, int | None, int | None, int | None]] = {
    "Conv": (1, None, None, 2),
    "FusedConv": (1, None, None, 2),
    "ConvTranspose": (1, None, None, 2),
    "Gemm": (1, None, None, 2),
    "FusedGemm": (1, None, None, 2),
    "MatMul": (1, None, None, None),
    "QLinearConv": (3, 4, 5, 8),
    "QLinearMatMul": (3, 4, 5, None),
    "QGemm": (3, 4, 5, 6),
    "ConvInteger": (1, None, 3, None),
    "MatMulInteger": (1, None, 3, None),
}
_PER_CHANNEL = {
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
    "LayerNormalization": ("weight", "bias"),
    "GroupNormalization": ("weight", "bias"),
}
_BEFORE_BIAS = ("Cast", "QuantizeLinear", "DequantizeLinear")


def read_onnx(file: Blob, folder: Folder, budget: Budget, blueprint: Blueprint) -> Contents:
    budget.held_bytes.spend(file.size)
    content = bytes(file.read())
    _count_fields(io.BytesIO(content), len(content), onnx.ModelProto.DESCRIPTOR, budget, 0)
    graph = _Graph(onnx.load_model_from_string(content).graph, folder, budget)
    contents = flatten({name: Stored.of(t) for name, t in graph.weights().items()}, "ONNX model", budget)
    if graph.saw_quantised:
        contents.notes.append("dequantised integer weights")
    return contents


def _count_fields(stream: io.BytesIO, end: int, message: Any, budget: Budget, depth: int) -> None:
    """Pay for every field before protobuf parses any: two bytes on disk can be a whole message in memory."""
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested more than {MAX_DEPTH} levels deep.")
    while stream.tell() < end:
        budget.fields.spend()
        number, wire_type = divmod(_varint(stream), 8)
        if wire_type == 0:
            _varint(stream)
            continue
        size = _varint(stream) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        stop = stream.tell() + size
        if stop > end:
            raise EOFError("a field is cut short")
        field = message.fields_by_number.get(number)
        if wire_type == 2 and field and field.message_type:
            _count_fields(stream, stop, field.message_type, budget, depth + 1)
        stream.seek(stop)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an integer never ends")


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _input_name(node: onnx.NodeProto, position: int | None) -> str:
    return node.input[position] if position is not None and position < len(node.input) else ""


class _Graph:
    def __init__(self, graph: onnx.GraphProto, folder: Folder, budget: Budget) -> None:
        self.saw_quantised = False
        self._graph = graph
        self._folder = folder
        self._budget = budget
        self._constants: State = {}
        self._origins: dict[str, str] = {}  # the initialiser that each folded constant came from
        self._used: set[str] = set()
        self._consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        budget.tensors.spend(len(graph.initializer))
        for initialiser in graph.initializer:
            if (tensor := self._tensor(initialiser)) is not None:
                self._constants[initialiser.name] = tensor
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)
            if (tensor := self._fold(node)) is not None:
                budget.values.spend(tensor.numel())
                self._constants[node.output[0]] = tensor
                if node.op_type not in ("Constant", "Identity"):  # an Identity names a repeated parameter
                    self._origins[node.output[0]] = self._origin(node.input[0])

    def weights(self) -> State:
        """Each layer's tensors in the order of use, then the other parameters that kept their names."""
        layers: dict[str, State] = {}
        seen = set()
        for position, node in enumerate(self._graph.node):
            source, layer = self._layer(node)
            if layer and (key := (source, *node.input[2:])) not in seen:
                seen.add(key)
                self._budget.tensors.spend()
                name = self._layer_name(node, source)
                layers[name if name and name not in layers else f"node{position}"] = layer
        tensors = {
            f"{name}.{leaf}": tensor for name, layer in layers.items() for leaf, tensor in layer.items()
        }
        for initialiser in self._graph.initializer:
            name = initialiser.name
            if (
                name in self._constants
                and name not in self._used
                and self._constants[name].is_floating_point()
            ):
                tensors.setdefault(name, self._constants[name])
        return tensors

    def _tensor(self, proto: onnx.TensorProto) -> Tensor | None:
        checked_shape(proto.dims, self._budget)
        if proto.data_type in (proto.STRING, proto.COMPLEX64, proto.COMPLEX128):
            return None
        if proto.data_location == proto.EXTERNAL:
            where = {entry.key: entry.value for entry in proto.external_data}
            data = self._folder.open_named_by_suspect(where["location"])
            start = int(where.get("offset", 0))
            part = data.part(start, int(where.get("length", data.size - start)))
            self._budget.held_bytes.spend(part.size)
            proto.raw_data, proto.data_location = bytes(part.read()), proto.DEFAULT
        array = numpy_helper.to_array(proto)
        if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
            return torch.from_numpy(array.astype(np.int64))
        return torch.from_numpy(array.astype(array.dtype if array.dtype.kind in "iub" else np.float32))

    def _origin(self, name: str) -> str:
        return self._origins.get(name, name)

    def _input(self, node: onnx.NodeProto, position: int | None) -> Tensor | None:
        name = _input_name(node, position)
        return self._constants.get(name) if name else None

    def _take(self, node: onnx.NodeProto, position: int | None) -> Tensor | None:
        self._used.add(self._origin(_input_name(node, position)))
        return self._input(node, position)

    def _fold(self, node: onnx.NodeProto) -> Tensor | None:
        """The output of a node that only restates a constant."""
        if node.op_type == "Constant":
            value = _attributes(node).get("value")
            return None if value is None else self._tensor(value)
        value, second = self._input(node, 0), self._input(node, 1)
        if value is None:
            return None
        match node.op_type:
            case "Identity" | "Cast" | "CastLike" | "QuantizeLinear":
                return value
            case "Transpose":
                return value.permute(_attributes(node).get("perm") or list(range(value.ndim))[::-1])
            case "Reshape" if second is not None and second.numel() <= 8 and bool(second.all()):
                return value.reshape(second.tolist())
            case "DequantizeLinear" if second is not None:
                self.saw_quantised = True
                if any(
                    n.op_type == "QuantizeLinear" for n in self._consumers[self._origin(node.input[0])][:1]
                ):
                    return value  # stored in full precision, and rounded only when the graph runs
                return dequantise(value, second, self._input(node, 2), _attributes(node).get("axis", 1))
        return None

    def _layer(self, node: onnx.NodeProto) -> tuple[str, State]:
        """The name of the constant that is the node's weight, and the node's tensors."""
        if node.op_type in _PER_CHANNEL:
            found = {leaf: self._take(node, i) for i, leaf in enumerate(_PER_CHANNEL[node.op_type], 1)}
            return _input_name(node, 1), {leaf: t for leaf, t in found.items() if t is not None}
        if node.op_type not in _WEIGHTED:
            return "", {}
        weight_at, scale_at, zero_point_at, bias_at = _WEIGHTED[node.op_type]
        weight, bias = self._take(node, weight_at), self._take(node, bias_at)
        if weight is None or weight.ndim < 2:
            return "", {}
        self._budget.values.spend(weight.numel())
        source, options = node.input[weight_at], _attributes(node)
        by_columns = "Conv" not in node.op_type and not options.get("transB")
        scale = self._input(node, scale_at)
        if node.op_type.endswith("Integer"):  # a later node applies the scale, which shares the weight's name
            scale = self._constants.get(source.removesuffix("_quantized") + "_scale")
        if scale is not None:
            self.saw_quantised = True
            weight = dequantise(weight, scale, self._input(node, zero_point_at), int(by_columns))
            if bias is not None and (input_scale := self._input(node, 1)) is not None:
                bias = dequantise(bias, scale * input_scale.reshape(()), None)
        weight = weight.transpose(-1, -2) if by_columns else weight
        if "alpha" in options:
            weight = weight * float(options["alpha"])
        if bias is not None:
            bias = bias.flatten() * float(options.get("beta", 1))
        elif (bias := self._added_bias(node, len(weight))) is None and node.op_type in ("Conv", "Gemm"):
            bias = torch.zeros(len(weight))  # exporters leave out a bias of zeros
        return source, {"weight": weight} if bias is None else {"weight": weight, "bias": bias}

    def _added_bias(self, node: onnx.NodeProto, width: int) -> Tensor | None:
        """The bias of a layer that was exported as a product followed by a sum."""
        skipped = (*_BEFORE_BIAS, "Mul") if node.op_type.endswith("Integer") else _BEFORE_BIAS
        for _ in range(4):
            following = self._consumers[node.output[0]]
            if len(following) != 1 or following[0].op_type not in (*skipped, "Add"):
                return None
            node = following[0]
            if node.op_type == "Add":
                for position in (0, 1):
                    if (term := self._input(node, position)) is not None and term.numel() == width:
                        self._take(node, position)
                        return term.flatten()
                return None
        return None

    def _layer_name(self, node: onnx.NodeProto, source: str) -> str:
        """From the parameter's name or else from the node's scope, such as /layer1/layer1.0/conv1/Conv."""
        parameter = self._origin(source).removesuffix("_quantized")
        if parameter.endswith(".weight"):
            return parameter.removesuffix(".weight")
        scopes = str(node.name)[:MAX_NAME].split("/")[1:-1]
        inner = [*scopes[1:], ""]
        return ".".join(s for s, next_ in zip(scopes, inner, strict=False) if not next_.startswith(f"{s}."))
