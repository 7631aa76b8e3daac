"""Turn matrices to the run's layout, where a format does not say which way torch had them.

Hugging Face's Conv1D stores (inputs, outputs), and Linear the reverse. ONNX, GGUF and bitsandbytes keep one
layout for both.
"""

import math

from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import alone, layers_of, value_distance
from fedwitness.verification.loading.naming import match_names
from fedwitness.verification.loading.stored import Stored, Tensors


def oriented(tensors: Tensors, blueprint: Blueprint) -> Tensors:
    """The tensors, with each matrix of unknown orientation turned as the run's is."""
    unsure = {name: tensor for name, tensor in tensors.items() if tensor.may_be_transposed}
    if not unsure:
        return tensors
    namesakes: dict[Stored, Stored] = {}
    for match in match_names(layers_of(unsure), blueprint.layers, blueprint):
        for ours, theirs in match.pairs.items():
            for leaf in ours.tensors.keys() & theirs.tensors.keys():
                namesakes.setdefault(theirs.tensors[leaf], ours.tensors[leaf])
    turn = {
        tensor: tensor.shape != ours.shape
        for tensor, ours in namesakes.items()
        if (tensor.shape == ours.shape) != (tensor.shape[::-1] == ours.shape)
    }
    # A square matrix is taken as it is, unread, if every oblong one with a known name is.
    squares_are_settled = bool(turn) and not any(turn.values())
    for tensor in unsure.values():
        if tensor not in turn and not (squares_are_settled and tensor in namesakes):
            kept, turned = (
                _distance(t, namesakes.get(tensor), blueprint) for t in (tensor, tensor.transposed())
            )
            if min(kept, turned) < math.inf:
                turn[tensor] = turned < kept
    usually = 2 * sum(turn.values()) > len(turn)  # decides for those whose units were reordered or removed
    return {
        name: tensor.transposed() if name in unsure and turn.get(tensor, usually) else tensor
        for name, tensor in tensors.items()
    }


def _distance(tensor: Stored, namesake: Stored | None, blueprint: Blueprint) -> float:
    if namesake is None:
        return blueprint.distance_to_nearest(tensor)
    return value_distance(alone("", namesake), alone("", tensor))
