"""Matrix products at the processor's full speed. On AMD's, oneDNN is twice as fast as torch's MKL."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.overrides import overridden

HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # as on x86
LEAST_VALUES = 1 << 16  # in a weight: with fewer, the call to oneDNN costs what it saves
FEW_ROWS = 64  # oneDNN rearranges its second factor first, so with so few rows that had better be they


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, to the precision of torch's own `linear`."""
    if not (HAS_BOTH and _is_large(weight) and _is_plain(rows) and rows.shape[-1:] == weight.shape[1:]):
        return nn.functional.linear(rows, weight, bias)
    linear = partial(torch.ops.mkldnn._linear_pointwise, B=None, attr="none", scalars=[], algorithm="")
    flat = rows.reshape(-1, rows.shape[-1]).contiguous()
    if weight.T.is_contiguous() or len(flat) > FEW_ROWS:
        output = linear(flat, weight if weight.T.is_contiguous() else weight.contiguous())
    else:
        output = linear(weight, flat).T.contiguous()
    return (output if bias is None else output.add_(bias)).view(*rows.shape[:-1], -1)


def _is_large(weight: Tensor) -> bool:
    return _is_plain(weight) and weight.numel() >= LEAST_VALUES


def _is_plain(tensor: Tensor) -> bool:
    """Whether oneDNN can take the tensor, and no gradient is wanted of it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cpu, tensor.dtype, tensor.layout) == (True, torch.float32, torch.strided)
        and not (tensor.is_nested or (tensor.requires_grad and torch.is_grad_enabled()))
        and tensor.numel() > 0
    )


def plain_linears(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The model's linear layers that do nothing but their product, with their names."""
    for path, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        if is_linear and "forward" not in vars(module):
            yield path, module


@contextmanager
def quick_linears(model: nn.Module) -> Iterator[None]:
    """Within this, the model's large linear layers use `product`."""

    def forward(module: nn.Linear, input: Tensor) -> Tensor:
        return product(input, module.weight, module.bias)

    with ExitStack() as stack:
        for _, module in plain_linears(model):
            if _is_large(module.weight):
                stack.enter_context(overridden(module, forward=partial(forward, module)))
        yield
