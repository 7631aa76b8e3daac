"""Defaults that keep the smoothing of a network to under a minute. They count operations, so they repeat."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedwitness.certify.linear_head import LinearHead
from fedwitness.models.evaluation import device_of, evaluating

OPERATIONS = {"cpu": 5e11, "cuda": 2e14}  # a rough guess at what each device does in under a minute
LEAST_OPERATIONS = 2e6  # an input costs about this much in overhead, however small the model
SAMPLES, FEW_SAMPLES = 1000, 100  # CRFL's number of noisy models, and a tenth for a large network
FEWEST_EXAMPLES = 50  # a chosen floor, so that an accuracy still means something


def default_samples(model: nn.Module, input_shape: tuple[int, ...]) -> int:
    """Choose how many noisy models vote: fewer for a costly network."""
    return SAMPLES if _passes(model, input_shape) >= SAMPLES * FEWEST_EXAMPLES else FEW_SAMPLES


def default_examples(model: nn.Module, input_shape: tuple[int, ...], samples: int) -> int:
    """Choose how many examples to certify with that many noisy models."""
    return max(FEWEST_EXAMPLES, _passes(model, input_shape) // samples)


def _passes(model: nn.Module, input_shape: tuple[int, ...]) -> int:
    """How many times one noisy model can be run on one input."""
    if LinearHead.find(model, input_shape):
        return 2**62
    device = device_of(model)
    with evaluating(model), FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, *input_shape, device=device))
    return int(OPERATIONS[device.type] / max(counter.get_total_flops() / 2, LEAST_OPERATIONS))
