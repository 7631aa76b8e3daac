"""Channels last is the faster layout for convolutions, but a user's own `forward` may call `view`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

SAFE_MODULES = ("torch.nn.modules.", "fedwitness.models.")


def _is_safe(model: nn.Module) -> bool:
    return all(type(layer).__module__.startswith(SAFE_MODULES) for layer in model.modules())


def laid_out_for(model: nn.Module, inputs: Tensor) -> Tensor:
    """The inputs with channels last, if they are images and the model is known to take that."""
    if inputs.ndim != 4 or not _is_safe(model):
        return inputs
    return inputs.clone(memory_format=torch.channels_last)  # one channel passes for contiguous either way


@contextmanager
def kernels_channels_last(model: nn.Module) -> Iterator[None]:
    """Keep the model's kernels with channels last meanwhile, if it is known to take that."""
    safe = _is_safe(model)
    kernels = [layer.weight for layer in model.modules() if safe and isinstance(layer, nn.Conv2d)]
    try:
        for kernel in kernels:
            kernel.data = kernel.data.to(memory_format=torch.channels_last)
        yield
    finally:
        for kernel in kernels:
            kernel.data = kernel.data.to(memory_format=torch.contiguous_format)
