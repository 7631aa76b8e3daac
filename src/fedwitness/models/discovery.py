"""Finding a model's interface by running it on an example."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.dataflow import Dataflow
from fedwitness.models.interface import PLACE, Batch, Input, Interface
from fedwitness.models.layers import matrices_of
from fedwitness.models.outputs import predictions_in
from fedwitness.models.plain import paired, plain
from fedwitness.models.running import probing
from fedwitness.tensors import tied_names

# Values that all layers together may give for one batch of probes: a gigabyte, if all were kept.
AFFORDABLE_VALUES = 1 << 28
MOST_EXAMPLES = 512  # of the user's batch; more would not change the mark


@dataclass(frozen=True)
class Discovery:
    """What running a model on an example showed."""

    interface: Interface
    example: Batch  # empty where the user gave only a shape
    order: list[str]  # the layers that meet the data, by when they first do
    last: set[str]  # those that give an output directly
    said_classifier: bool = False  # by the user, and not inferred from shapes
    takes_triggers: bool = True  # if it is a classifier with a feature layer


def discover(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    example: Any = None,
    classifier: bool | None = None,
) -> Discovery:
    """Find what the model takes and returns, from the shape of an input or from `example`.

    That is a batch: a tensor, a tuple of arguments or a dict of keywords. No shape tells a row of class
    scores from one of regression values. Unless `classifier` says, a row is read as scores for images or
    with `input_shape`, so that answers can be traced. Triggers never rest on that: see `as_told`.
    """
    found = replace(_try_inputs(model, input_shape, example), said_classifier=bool(classifier))
    if classifier and not found.interface.classes:
        raise InputError(
            "classifier=True needs a model that takes one real tensor and returns one row of two or more "
            "scores for each example. Leave it out: the code marks any model."
        )
    if classifier is None:
        classifier = input_shape is not None or found.interface.takes_images
    return found if classifier else replace(found, interface=replace(found.interface, classes=0))


def _try_inputs(model: nn.Module, input_shape: Sequence[int] | None, example: Any) -> Discovery:
    if not isinstance(model, nn.Module):
        raise refusal(f"it is a {type(model).__name__}, and not a torch.nn.Module")
    model = plain(model)
    if (input_shape is None) == (example is None):
        raise InputError("Give either example, a batch that the model accepts, or input_shape.")
    if input_shape is None:
        return _discover(model, *_taken_apart(example), is_given=True)
    try:
        return _discover(model, *_taken_apart(torch.full((2, *input_shape), 0.5)), is_given=False)
    except InputError:
        with suppress(InputError):  # the shape may be that of token ids
            return _discover(model, *_taken_apart(torch.ones(2, *input_shape).long()), is_given=False)
        raise


def refusal(reason: str) -> InputError:
    """The error for a model that cannot be marked."""
    return InputError(f"This model cannot be marked: {reason}.")


def _taken_apart(example: Any) -> tuple[Interface, list[Tensor]]:
    batch: list[Tensor] = []
    inputs: list[Input] = []

    def stored(value: Any, name: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            tensor = torch.as_tensor(value).detach().to("cpu", copy=True)
            if not tensor.ndim or not tensor.numel() or not tensor.isfinite().all():
                raise InputError(
                    f"The example's {name} must be a batch of one or more rows of finite values."
                )
            inputs.append(Input(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape[1:])))
            batch.append(tensor.contiguous())
            return {PLACE: len(batch) - 1}
        if isinstance(value, Mapping):
            return {str(key): stored(each, str(key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [stored(each, f"{name}_{at}") for at, each in enumerate(value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise InputError(f"The example's {name} is a {type(value).__name__}. Use tensors and plain values.")

    call = stored(example if isinstance(example, Mapping | tuple | list) else (example,), "arr")
    if not batch:
        raise InputError("The example holds no tensor.")
    arguments, keywords = ([], call) if isinstance(call, dict) else (call, {})
    return Interface(tuple(inputs), arguments, keywords), batch


def _discover(model: nn.Module, interface: Interface, example: list[Tensor], is_given: bool) -> Discovery:
    # Three rows, so that an axis of two classes or channels is not taken for the batch.
    batch = [tensor[torch.arange(3) % len(tensor)] for tensor in example]
    resizable = len({len(tensor) for tensor in example}) == 1
    try:
        output, flow, fed = _watch(model, interface, batch if resizable else example)
    except InputError:  # as on a graph, whose rows are not independent examples
        resizable = False
        output, flow, fed = _watch(model, interface, example)
    if not (predictions := predictions_in(output)):
        raise refusal("it returns no tensor of real values, by which to keep the mark faint")
    inputs = tuple(
        replace(each, vocabulary=_vocabulary(tensor, flow))
        for each, tensor in zip(interface.inputs, fed, strict=True)
    )
    first = example[0]
    is_real = interface.arguments == [{PLACE: 0}] and first.is_floating_point() and not inputs[0].vocabulary
    is_row = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 3 and output.shape[1] > 1
    interface = replace(
        interface,
        inputs=inputs,
        classes=output.shape[1] if is_real and is_row and resizable else 0,
        affordable=max(2, 3 * AFFORDABLE_VALUES // max(flow.values, 1)) if resizable else 0,
        value_range=_range_of(first) if is_real else None,
        aliases=tied_names(model),
        complex=paired(model),
    )
    kept = [tensor[:MOST_EXAMPLES] for tensor in example if is_given] if resizable else example
    return Discovery(interface, kept, list(flow.order), flow.last_layers(predictions))


def _watch(model: nn.Module, interface: Interface, batch: Batch) -> tuple[Any, Dataflow, Batch]:
    fed = interface.fitted(model, batch)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    flow = Dataflow({layer: parameters[each.tensor] for layer, each in matrices_of(model).items()}, fed)
    arguments, keywords = interface.call(fed)
    try:
        with probing(model), flow:
            return model(*arguments, **keywords), flow, fed
    except Exception as error:
        shapes = ", ".join(f"{each.dtype} inputs of shape {each.shape}" for each in interface.inputs)
        raise refusal(f"it fails on {shapes}: {error}") from error


def _vocabulary(tensor: Tensor, flow: Dataflow) -> int | None:
    """The smallest table that this input indexes, as it is or after a cast."""
    sizes = [
        size
        for at, (indices, size) in enumerate(flow.lookups)
        if indices.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
        or (at == 0 and tensor.is_floating_point() and torch.equal(indices, tensor.to(indices.dtype)))
    ]
    return min(sizes, default=None)


def _range_of(tensor: Tensor) -> tuple[float, float] | None:
    low, high = math.floor(tensor.min()), math.ceil(tensor.max())
    return None if low >= 0 and high <= 1 else (float(low), float(max(high, low + 1)))
