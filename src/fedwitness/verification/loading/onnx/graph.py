"""An ONNX graph's constants: its initialisers, and the outputs of nodes that only restate them."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.verification.loading.arrays import checked_shape
from fedwitness.verification.loading.disk import Folder
from fedwitness.verification.loading.limits import MAX_DIMENSIONS, Budget
from fedwitness.verification.loading.quantised import dequantise


def attributes(node: NodeProto) -> dict[str, Any]:
    """A node's attributes, by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Graph:
    """An ONNX graph's constants, and the nodes that do more than restate them."""

    def __init__(self, graph: onnx.GraphProto, folder: Folder, budget: Budget) -> None:
        self.budget, self.saw_quantised = budget, False
        self.constants: State = {}
        self.operators: list[NodeProto] = []
        self._folder = folder
        self._origins: dict[str, str] = {}
        self._rounded_later: set[str] = set()
        budget.tensors.spend(len(graph.initializer))
        for initialiser in graph.initializer:
            if (tensor := self._tensor(initialiser)) is not None:
                self.constants[initialiser.name] = tensor
        for node in graph.node:
            if (tensor := self._fold(node)) is None:
                self.operators.append(node)
                continue
            budget.pay_for(tensor.shape)
            self.constants[node.output[0]] = tensor
            if node.op_type not in ("Constant", "Identity"):  # an Identity names a repeated parameter
                self._origins[node.output[0]] = self.origin(node.input[0])
            if node.op_type == "QuantizeLinear":
                self._rounded_later.add(self.origin(node.input[0]))

    def origin(self, name: str) -> str:
        """The initialiser that a constant came from."""
        return self._origins.get(name, name)

    def input(self, node: NodeProto, position: int) -> Tensor | None:
        """The node's input at that position, if it is a constant."""
        return self.constants.get(node.input[position]) if position < len(node.input) else None

    def _tensor(self, proto: onnx.TensorProto) -> Tensor | None:
        checked_shape(proto.dims, self.budget)
        if proto.data_type in (proto.STRING, proto.COMPLEX64, proto.COMPLEX128):
            return None
        if proto.data_location == proto.EXTERNAL:
            where = {entry.key: entry.value for entry in proto.external_data}
            data = self._folder.open(where["location"])
            start = int(where.get("offset", 0))
            part = data.part(start, int(where.get("length", data.size - start)))
            self.budget.held_bytes.spend(part.size)
            proto.raw_data, proto.data_location = bytes(part.read()), proto.DEFAULT
        array = numpy_helper.to_array(proto)
        if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
            return torch.from_numpy(array.astype(np.int64))
        is_kept = array.dtype.kind in "iub" or array.dtype == np.float64
        return torch.from_numpy(array.astype(array.dtype if is_kept else np.float32))

    def _fold(self, node: NodeProto) -> Tensor | None:
        if node.op_type == "Constant":
            value = attributes(node).get("value")
            return None if value is None else self._tensor(value)
        given = [self.constants.get(name) for name in node.input if name]
        inputs = [each for each in given if each is not None]
        if not inputs or len(inputs) < len(given):
            return None
        value, *others = inputs
        match (
            node.op_type,
            [each.tolist() for each in others if each.ndim == 1 and len(each) <= MAX_DIMENSIONS],
        ):
            case "Identity" | "Cast" | "CastLike" | "QuantizeLinear", _:
                return value
            case "Transpose", _:
                return value.permute(attributes(node).get("perm") or list(range(value.ndim))[::-1])
            case "Reshape", [shape] if all(shape):
                return value.reshape(shape)
            case "Unsqueeze", [[axis]] if value.ndim < MAX_DIMENSIONS:
                return value.unsqueeze(axis)
            case "Slice", ([[start], [end], [axis]] | [[start], [end], [axis], [1]]):
                return value.movedim(axis, 0)[start:end].movedim(0, axis)
            case "Concat", _:
                self.budget.held_bytes.spend(sum(each.nbytes for each in inputs))
                return torch.cat(inputs, attributes(node)["axis"])
            case "DequantizeLinear", _ if others:
                self.saw_quantised = True
                if self.origin(node.input[0]) in self._rounded_later:
                    return value  # stored in full precision, and rounded only when the graph runs
                return dequantise(value, others[0], self.input(node, 2), attributes(node).get("axis", 1))
        return None
