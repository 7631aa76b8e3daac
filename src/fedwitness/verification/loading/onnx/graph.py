"""An ONNX graph's constants: its initialisers, and the outputs of nodes that only restate them."""

from collections import defaultdict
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


def input_name(node: NodeProto, position: int | None) -> str:
    """The name of the node's input at that position, or "" if it has none."""
    return node.input[position] if position is not None and position < len(node.input) else ""


class Graph:
    """An ONNX graph's constants, and which of them a layer has taken."""

    def __init__(self, graph: onnx.GraphProto, folder: Folder, budget: Budget) -> None:
        self.nodes, self.budget, self.saw_quantised = graph.node, budget, False
        self.constants: State = {}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self._folder = folder
        self._initialisers = [each.name for each in graph.initializer]
        self._folded_from: dict[str, list[str]] = {}
        self._origins: dict[str, str] = {}
        self._taken: set[str] = set()
        budget.tensors.spend(len(graph.initializer))
        for initialiser in graph.initializer:
            if (tensor := self._tensor(initialiser)) is not None:
                self.constants[initialiser.name] = tensor
        for node in graph.node:
            for name in node.input:
                self.consumers[name].append(node)
            if (tensor := self._fold(node)) is not None:
                budget.pay_for(tensor.shape)
                self.constants[node.output[0]] = tensor
                if node.op_type not in ("Constant", "Identity"):  # an Identity names a repeated parameter
                    self._folded_from[node.output[0]] = list(node.input)
                    self._origins[node.output[0]] = self.origin(node.input[0])

    def origin(self, name: str) -> str:
        """The initialiser that a constant came from."""
        return self._origins.get(name, name)

    def input(self, node: NodeProto, position: int | None) -> Tensor | None:
        """The node's input at that position, if it is a constant."""
        name = input_name(node, position)
        return self.constants.get(name) if name else None

    def take(self, node: NodeProto, position: int | None) -> Tensor | None:
        """An input that a layer has accounted for, with all that it was folded from.

        It is paid for at each use, since many layers may share it, and each makes a copy.
        """
        waiting = [input_name(node, position)]
        while waiting:
            self._taken.add(name := waiting.pop())
            waiting += self._folded_from.pop(name, [])
        if (tensor := self.input(node, position)) is not None:
            self.budget.pay_for(tensor.shape)
        return tensor

    def untaken(self) -> State:
        """The initialisers that no layer has taken."""
        return {
            n: self.constants[n] for n in self._initialisers if n in self.constants and n not in self._taken
        }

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
                if any(n.op_type == "QuantizeLinear" for n in self.consumers[self.origin(node.input[0])][:1]):
                    return value  # stored in full precision, and rounded only when the graph runs
                return dequantise(value, others[0], self.input(node, 2), attributes(node).get("axis", 1))
        return None
