"""Scoring a model on labelled data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedwitness.data import as_inputs
from fedwitness.models.memory_format import laid_out_for
from fedwitness.tensors import State

BATCH_SIZE = 128


def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """The share of `x` that the model labels `y`; NaN when there are no examples."""
    return loss_and_accuracy(model, x, y)[1]


def loss_and_accuracy(model: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
    """The model's mean cross-entropy and accuracy; NaN when there are no examples."""
    if not len(y):
        return math.nan, math.nan
    device = device_of(model)
    with evaluating(model):
        batches = (as_inputs(batch.to(device)).to(dtype_of(model)) for batch in x.split(BATCH_SIZE))
        scores = torch.cat([model(laid_out_for(model, batch)) for batch in batches])
    labels = y.to(device, torch.int64)
    return float(cross_entropy(scores.float(), labels)), int((scores.argmax(1) == labels).sum()) / len(y)


def device_of(model: nn.Module) -> torch.device:
    """The device of the model's first parameter, or the CPU if it has none."""
    return next(model.parameters(), torch.empty(0)).device


def on_device_of(model: nn.Module, state: State) -> State:
    """The tensors of `state`, on the model's device."""
    device = device_of(model)
    return {name: tensor.to(device) for name, tensor in state.items()}


def dtype_of(model: nn.Module) -> torch.dtype:
    """The type of the model's first real parameter, or else float32."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, with no gradients. Each layer gets its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training
