"""ONNX keeps a recurrent layer's directions in one tensor, and its gates in another order than PyTorch."""

from collections.abc import Collection

import torch
from onnx import NodeProto

from fedwitness.tensors import State
from fedwitness.verification.loading.onnx.graph import Graph
from fedwitness.verification.loading.quantised import dequantise

# Where ONNX has each of PyTorch's gates.
GATES = {"LSTM": (0, 2, 3, 1), "DynamicQuantizeLSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_INITIAL_STATES = (5, 6)  # positions among the inputs
_SCALES = {"weight_ih": 8, "weight_hh": 10}  # each is followed by its zero point


def recurrent_layer(graph: Graph, node: NodeProto) -> State:
    """The node's tensors, named as the first layer of a module."""
    found = {"weight_ih": graph.take(node, 1), "weight_hh": graph.take(node, 2)}
    packed = {leaf: tensor for leaf, tensor in found.items() if tensor is not None}
    for position in _INITIAL_STATES:
        graph.take(node, position)
    if node.op_type == "DynamicQuantizeLSTM":
        graph.saw_quantised = True
        for leaf, weight in packed.items():
            scale, zero_point = (
                graph.constants[node.input[_SCALES[leaf] + i]].reshape(len(weight), -1) for i in (0, 1)
            )
            graph.take(node, _SCALES[leaf]), graph.take(node, _SCALES[leaf] + 1)
            packed[leaf] = dequantise(weight.mT, scale, zero_point)
    if packed and (biases := graph.take(node, 3)) is not None:
        packed["bias_ih"], packed["bias_hh"] = biases.chunk(2, 1)
    order = torch.tensor(GATES[node.op_type])
    return {
        f"{leaf}_l0{direction}": tensor[at].unflatten(0, (len(order), -1))[order].flatten(0, 1)
        for at, direction in enumerate(("", "_reverse"))
        for leaf, tensor in packed.items()
        if at < len(tensor)
    }


def stacked(layer: State, below: State, leaves: Collection[str]) -> State:
    """`layer` renamed as the next of the module `below`. Empty unless it fits, and the run is so deep."""
    depth = sum(leaf.startswith("weight_hh") and not leaf.endswith("_reverse") for leaf in below)
    fits = all("weight_hh_l0" in each for each in (layer, below)) and f"weight_hh_l{depth}" in leaves
    if not fits or layer["weight_hh_l0"].shape != below["weight_hh_l0"].shape:
        return {}
    return {leaf.replace("_l0", f"_l{depth}"): tensor for leaf, tensor in layer.items()}
