"""Where a classifier can carry a mark, found by running it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedwitness.errors import InputError

# An exact copy scores about the square root of its code's length, and the threshold is near 7.
MIN_CODE_WEIGHTS = 256


@dataclass(frozen=True)
class Layout:
    layers: tuple[str, ...]  # every linear and convolutional layer, in the order in which they run
    carriers: tuple[str, ...]  # those that carry the per-copy code
    head: str
    feature_layer: str | None  # carries the triggers; a bare head has none
    features: int  # the decoder's input width
    classes: int


def weight_name(layer: str) -> str:
    return f"{layer}.weight" if layer else "weight"


def find_layout(
    model: nn.Module,
    inputs: Tensor,
    *,
    head: str | None = None,
    feature_layer: str | None = None,
    carriers: Sequence[str] = (),
) -> Layout:
    """Run the model on two inputs and place the mark. The keyword arguments override what is found."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise _refusal(f"it is wrapped in {type(model).__name__}; give its .module instead")
    if isinstance(model, torch.jit.ScriptModule):
        raise _refusal("it is TorchScript, whose layers cannot be watched; give the plain module instead")
    state = model.state_dict()
    candidates = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and weight_name(name) in state
    ]
    try:
        with torch.no_grad(), watching(model.eval(), candidates) as seen:
            scores = model(inputs)
    except Exception as error:
        raise _refusal(f"it fails on inputs of shape {tuple(inputs.shape[1:])}: {error}") from error
    if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
        raise _refusal("it must return one tensor with a row for each input and a score for each class")
    layers = list(seen)
    if not layers:
        raise _refusal("it runs no torch.nn.Linear or torch.nn.Conv2d layer")

    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    weights = {layer: parameters[weight_name(layer)] for layer in layers}
    markable = [layer for layer, w in weights.items() if w.requires_grad and uses[id(w)] == 1]
    for chosen, allowed in [(head, layers), *((name, markable) for name in (feature_layer, *carriers))]:
        if chosen is not None and chosen not in allowed:
            raise _refusal(f'"{chosen}" is not among its usable layers: {", ".join(allowed)}')
    coded = [layer for layer in markable if not carriers or layer in carriers]
    if (size := sum(weights[layer].numel() for layer in coded)) < MIN_CODE_WEIGHTS:
        raise _refusal(
            f"its trainable, untied linear and convolutional layers hold {size} weights, and a verdict "
            f"needs at least {MIN_CODE_WEIGHTS}"
        )

    head = layers[-1] if head is None else head
    width = seen[head].input[0].numel()

    def feeds_head(layer: str) -> bool:
        # Triggers need a row for each input, which sequence-first and per-token layers do not have.
        by_input = len(seen[layer].input) == len(seen[head].input) == len(inputs)
        return by_input and _can_feed(model.get_submodule(layer), width)

    feeding = [
        layer for layer in layers[: layers.index(head)][-2:] if layer in markable and feeds_head(layer)
    ]
    if feature_layer is None:
        feature_layer = feeding[-1] if feeding else None
    elif layers.index(feature_layer) >= layers.index(head) or not feeds_head(feature_layer):
        raise _refusal(f'the units of "{feature_layer}" are not the {width} inputs of the head "{head}"')
    features = 0 if feature_layer is None else len(weights[feature_layer])
    return Layout(tuple(layers), tuple(coded), head, feature_layer, features, scores.shape[1])


def _can_feed(module: nn.Module, width: int) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.groups == 1 and width % module.out_channels == 0
    return width == module.out_features


def _refusal(reason: str) -> InputError:
    return InputError(f"This model cannot be marked: {reason}.")


@dataclass
class Call:
    input: Tensor
    output: Tensor


@contextmanager
def watching(model: nn.Module, layers: Sequence[str]) -> Iterator[dict[str, Call]]:
    """Collect what each of `layers` takes and gives, in the order in which they first run."""
    seen: dict[str, Call] = {}
    with ExitStack() as hooks:
        for layer in layers:

            def keep(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor, layer: str = layer) -> Tensor:
                seen[layer] = Call(inputs[0], output)
                return output.clone()  # an in-place activation must not overwrite what we keep

            hooks.enter_context(model.get_submodule(layer).register_forward_hook(keep))
        yield seen


class _Reached(Exception):
    pass


@torch.no_grad()
def input_of(layer: str, model: nn.Module, weights: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """What `layer` is fed when the model runs with `weights`. Later layers are not run."""
    reached: list[Tensor] = []

    def stop(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        reached.append(arguments[0])
        raise _Reached

    with model.get_submodule(layer).register_forward_pre_hook(stop), suppress(_Reached):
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
