"""Weights run here as if they were served. Their function can carry a mark that their values have lost."""

from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.data import as_inputs
from fedwitness.errors import InputError
from fedwitness.models.running import runnable
from fedwitness.tensors import State
from fedwitness.verification.blackbox.answers import Predict
from fedwitness.watermark.scheme import Scheme


def predictor_of(model: nn.Module, state: State, scheme: Scheme) -> Predict:
    """A function that answers queries as the model does with the weights `state`."""
    weights, dtype = runnable(model, state)

    @torch.no_grad()
    def predict(images: npt.NDArray[Any]) -> Tensor:
        inputs = scheme.as_inputs(as_inputs(torch.from_numpy(images)), model).to(dtype)
        try:
            return functional_call(model, weights, inputs, tie_weights=False).log_softmax(1)
        except (RuntimeError, ValueError):
            raise InputError("The suspect's widths do not fit together in the run's architecture.") from None

    return predict
