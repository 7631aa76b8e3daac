"""Running a model with other weights, and without a trace in the caller's program."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedwitness.models.evaluation import device_of, evaluating
from fedwitness.models.outputs import tensors_in


def borrowed(model: nn.Module, stand_ins: Mapping[nn.Module, nn.Module] | None = None) -> nn.Module:
    """A copy that shares the parameters' memory, so they must not be written to. It may change device."""
    memo: dict[int, Any] = {id(layer): stand_in for layer, stand_in in (stand_ins or {}).items()}
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
    # The older weight normalisation, pruning and tied adapters keep computed tensors, which deepcopy refuses.
    for value in tensors_in([vars(module) for module in model.modules()]):
        if not value.is_leaf:
            memo[id(value)] = value.detach()
    return copy.deepcopy(model, memo)


def forget_weights(model: nn.Module) -> None:
    """Set the state's parameters on the CPU to zeros, which take no memory until they are written to."""
    for parameter in model.state_dict(keep_vars=True).values():
        if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.numel():
            zeros = torch.from_numpy(np.zeros(parameter.nbytes, np.uint8))  # torch would write each zero
            parameter.data = zeros.view(parameter.dtype).view(parameter.shape)


def widened(tensor: Tensor) -> Tensor:
    """The tensor in at least float32. Half precision would round a faint mark, or a small update, away."""
    return (
        tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor
    )


def widened_model(model: nn.Module) -> nn.Module:
    """Widen the model in place. Unlike `float()`, this leaves float64 and quantised weights as they are."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = widened(tensor.data)
    return model


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, on kernels that can be watched and differentiated. Draws are undone."""
    device, fast_attention = device_of(model), torch.backends.mha.get_fastpath_enabled()
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    uses_cudnn = torch.backends.cudnn.enabled
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cudnn.enabled = uses_cudnn and not recurrent  # it has no RNN gradient in eval mode
        with evaluating(model), torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        torch.backends.cudnn.enabled = uses_cudnn


class WritesUndone(TorchDispatchMode):
    """Puts back those of `tensors` that are changed in place within it. `written` then has their names."""

    supports_higher_order_operators = True  # such as flex_attention, which have no schema

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors, self._names = tensors, defaultdict[int, list[str]](list)
        self.written: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            self._names[_memory(tensor)].append(name)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch would take two seconds to import its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for declared, given in zip(
            func._schema.arguments if hasattr(func, "_schema") else (), args, strict=False
        ):
            if declared.is_write and isinstance(given, Tensor) and (memory := _memory(given)):
                self.written |= {n: self._tensors[n].detach().clone() for n in self._names.pop(memory, ())}
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for name, before in self.written.items():
            self._tensors[name].data.copy_(before)


def _memory(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def runnable(model: nn.Module, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], torch.dtype]:
    """`state` on the model's device and in one precision: the model's, or float64 if a tensor has that."""
    like, state = next(model.parameters()), dict(state)
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in state.values()) else like.dtype
    return {n: t.to(like.device, dtype if t.is_floating_point() else None) for n, t in state.items()}, dtype
