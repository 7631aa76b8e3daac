"""What a model's linear and convolutional layers are fed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.models.outputs import predictions_in
from fedwitness.models.products import quick_linears

CPU_BATCH = 32  # a larger batch's activations leave the cache, and take fresh pages every time


@dataclass
class Passage:
    """What a layer took and gave in one call."""

    input: Tensor
    output: Tensor


@contextmanager
def watching(model: nn.Module, layers: Sequence[str]) -> Iterator[dict[str, Passage]]:
    """Collect what each of `layers` takes and gives, in the order in which they first run."""
    seen: dict[str, Passage] = {}
    with ExitStack() as hooks:
        for layer in layers:

            def keep(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, layer: str = layer) -> Tensor:
                seen[layer] = Passage(inputs[0], output)
                return output.clone()  # an in-place activation must not overwrite what we keep

            hooks.enter_context(model.get_submodule(layer).register_forward_hook(keep))
        yield seen


@contextmanager
def outputs_of(model: nn.Module, layers: Sequence[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Collect the values that each of `layers` gives, flat, in each of its calls."""
    seen: dict[str, list[Tensor]] = {}
    with ExitStack() as hooks:
        for layer in layers:

            def keep(_: nn.Module, inputs: Any, output: Any, layer: str = layer) -> None:
                for each in predictions_in(output):
                    seen.setdefault(layer, []).append(each.flatten().clone())  # it may be changed in place

            hooks.enter_context(model.get_submodule(layer).register_forward_hook(keep))
        yield seen


def in_batches(inputs: Tensor, most: int | None = None) -> tuple[Tensor, ...]:
    """Split the inputs into nearly equal batches, no larger than `most` or than runs fastest."""
    size = min(most or len(inputs), CPU_BATCH if inputs.is_cpu else len(inputs))
    return inputs.tensor_split(-(-len(inputs) // size))


class _Reached(Exception):
    pass


@torch.no_grad()
def input_of(layer: str, model: nn.Module, weights: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """What `layer` is fed when the model runs with `weights`. Later layers are not run."""
    reached: list[Tensor] = []

    def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        reached.append(arguments[0])
        raise _Reached

    with model.get_submodule(layer).register_forward_pre_hook(stop), quick_linears(model), suppress(_Reached):
        functional_call(model, dict(weights), inputs, tie_weights=False)
    return reached[0]


def patches(module: nn.Module, inputs: Tensor) -> Tensor:
    """The vectors that the rows of the layer's weight are multiplied with: (inputs, positions, row width)."""
    if not isinstance(module, nn.Conv2d):
        return inputs.reshape(len(inputs), -1, inputs.shape[-1])
    height, width = module.kernel_size
    padding = module.padding
    if isinstance(padding, str):
        padding = (height // 2, width // 2) if padding == "same" else (0, 0)
    columns = nn.functional.unfold(inputs, (height, width), module.dilation, padding, module.stride)
    return columns.mT.reshape(len(inputs), -1, columns.shape[1] // module.groups)


def mean_patches(module: nn.Module, inputs: Tensor) -> Tensor:
    """Each input's mean patch: what decides the layer's output after pooling."""
    return patches(module, inputs).mean(1)
