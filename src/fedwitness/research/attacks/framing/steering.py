"""Models on which honest training gives a code away. Each function returns the model to steer to."""

from collections.abc import Callable

import torch
from torch import nn

from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name

LINEAR_BIAS = 0.3  # beyond the spread of a fresh layer's outputs
# These three did best in a random search on a three-layer perceptron.
WORKING_SHARE = 0.0625  # of the units, which keep the model's gradients alive
READOUT_BIAS, HIDDEN_SCALE = 0.1, 3.0
SILENT_BIAS = -3.0  # beyond the outputs even of a normalised layer


def linearised(leaker: Leaker, state: State) -> State:
    """The state with the units before the head always on, so their update is linear in the head's weights."""
    return state | {
        name: state[name] + LINEAR_BIAS for name in _shifts(leaker, state, len(leaker.layers) - 2)
    }


def with_readout(leaker: Leaker, state: State) -> State:
    """The state with most units before the last hidden layer set to collect its code in their update.

    The hidden layer gives them no weight, so all that flows back to them has passed through its mark.
    """
    if len(leaker.layers) < 3:
        return linearised(leaker, state)
    readout, hidden = (weight_name(layer) for layer in leaker.layers[-3:-1])
    units = len(state[readout])
    working = max(1, round(WORKING_SHARE * units))
    steered = {name: tensor.clone() for name, tensor in state.items()}
    steered[readout][working:] = 0
    for name in _shifts(leaker, state, len(leaker.layers) - 3):
        steered[name][:] = READOUT_BIAS
    if state[hidden][0].numel() % units == 0:
        steered[hidden].view(len(state[hidden]), units, -1)[:, working:] = 0
        steered[hidden] *= state[hidden].norm() / steered[hidden].norm().clamp(min=1e-30) * HIDDEN_SCALE
    # Half of each unit's examples switch it on, which gives its gradient a direction of its own.
    with torch.no_grad():
        model, outputs = leaker.holding(steered), []
        with model.get_submodule(leaker.layers[-2]).register_forward_hook(
            lambda *call: outputs.append(call[2])
        ):
            model(leaker.inputs(256))
    if (bias := f"{leaker.layers[-2]}.bias") in steered:
        steered[bias] -= outputs[0].transpose(0, 1).flatten(1).median(1).values.to(steered[bias])
    return steered


def silenced(leaker: Leaker, state: State) -> State:
    """The state with the units before the head always off, so that updates are pure weight decay."""
    return state | {
        name: state[name] + SILENT_BIAS for name in _shifts(leaker, state, len(leaker.layers) - 2)
    }


STEERINGS: dict[str, Callable[[Leaker, State], State]] = {
    "linear": linearised,
    "readout": with_readout,
    "silent": silenced,
}


def _shifts(leaker: Leaker, state: State, position: int) -> list[str]:
    """The last bias that the layer's units meet: that of its normalisation, or else its own."""
    if position < 0:
        return []
    modules = list(leaker.model.named_modules())
    at = [name for name, _ in modules].index(leaker.layers[position])
    following = modules[at + 1 : at + 2]
    norms = [n for n, m in following if isinstance(m, nn.modules.batchnorm._BatchNorm | nn.GroupNorm)]
    return [name for layer in (norms or [leaker.layers[position]]) if (name := f"{layer}.bias") in state]
