"""Undo the order in which ONNX Runtime stores filters for a processor's vector registers.

It pads the channels with zeros to whole blocks, and keeps a block's values together. The file does not say
how long a block is.
"""

import math

from torch import Tensor

from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.onnx.graph import Graph
from fedwitness.verification.loading.stored import Stored

_DOMAIN = "com.microsoft.nchwc"
_BLOCKS = (8, 16)  # channels: for AVX2, and for AVX-512 or ARM
_LAYERS_TRIED = 8  # one that is still like the run's settles it; more than one, in case that one was changed


def restore_filters(graph: Graph, blueprint: Blueprint) -> list[str]:
    """Puts the graph's filters back in PyTorch's order, or else takes them out. Returns notes."""
    nodes = [n for n in graph.nodes if (n.domain, n.op_type) == (_DOMAIN, "Conv")]
    filters = {n.input[1]: weight for n in nodes if (weight := graph.input(n, 1)) is not None}
    if not filters:
        return []
    for weight in filters.values():
        graph.budget.pay_for(weight.shape)
    distances = {
        block: min(
            blueprint.distance_to_nearest(Stored.of(_restored(weight, block, blueprint)))
            for weight in list(filters.values())[:_LAYERS_TRIED]
        )
        for block in _BLOCKS
        if not any(len(weight) % block for weight in filters.values())
    }
    block = min(distances, key=distances.__getitem__, default=0)
    if not block or (len(distances) > 1 and distances[block] == math.inf):
        for name in filters:
            del graph.constants[name]
        return [f"left out {len(filters)} convolutions that ONNX Runtime reordered: their order is unknown"]
    graph.constants |= {name: _restored(weight, block, blueprint) for name, weight in filters.items()}
    for node in nodes:
        if (bias := graph.input(node, 2)) is not None and node.input[1] in filters:
            graph.constants[node.input[2]] = bias[: len(graph.constants[node.input[1]])]
    return ["restored the order of filters that ONNX Runtime had optimised"]


def _restored(weight: Tensor, block: int, blueprint: Blueprint) -> Tensor:
    outputs, inputs, *kernel = weight.shape
    together = 1 if inputs % block else block  # a few input channels, as an image's, are not put in blocks
    blocked = weight.reshape(outputs // block, inputs // together, -1, together, block)
    padded = blocked.permute(0, 4, 1, 3, 2).reshape(weight.shape)
    used = padded.flatten(2).ne(0).any(2)
    least = [int(used.any(axis).nonzero().max()) + 1 if used.any() else 1 for axis in (1, 0)]
    # A pruned filter is all zeros too, so the run's own widths come first.
    shapes = (layer.shapes[0] for layer in blueprint.matrices.values())
    fitting = [
        shape[:2]
        for shape in shapes
        if list(shape[2:]) == kernel
        and max(least[0], outputs - block + 1) <= shape[0] <= outputs
        and max(least[1], inputs - together + 1) <= shape[1] <= inputs
    ]
    rows, columns = min(fitting, default=tuple(least))
    return padded[:rows, :columns]
