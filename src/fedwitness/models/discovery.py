"""Finding a model's interface by running it on an example."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.adapters import invocation_of
from fedwitness.models.dataflow import Dataflow
from fedwitness.models.interface import FORM, PLACE, Batch, Input, Interface, taken_apart
from fedwitness.models.layers import Matrix, matrices_of, weights_of
from fedwitness.models.outputs import has_class_logits, predictions_in, tensors_in
from fedwitness.models.plain import paired, plain
from fedwitness.models.running import WritesUndone, borrowed, probing
from fedwitness.tensors import tied_names

# Values that all layers together may give for one batch of probes: a gigabyte, if all were kept.
AFFORDABLE_VALUES = 1 << 28
MOST_EXAMPLES = 512  # of the user's batch; more would not change the mark


@dataclass(frozen=True)
class Discovery:
    """What running a model on an example showed."""

    interface: Interface
    example: Batch  # empty where the user gave only a shape
    matrices: dict[str, Matrix]  # those that meet the data, by when they first do, and then the others
    rows: dict[str, int]  # for those that meet it, by their tensor's name: how many rows they were given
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
    model = borrowed(plain(model))  # a model may take notes as it runs
    if (input_shape is None) == (example is None):
        raise InputError("Give either example, a batch that the model accepts, or input_shape.")
    if input_shape is None:
        return _discover(model, *_as_batch(example), is_given=True)
    try:
        return _discover(model, *_as_batch(torch.full((2, *input_shape), 0.5)), is_given=False)
    except InputError:
        with suppress(InputError):  # the shape may be that of token ids
            return _discover(model, *_as_batch(torch.ones(2, *input_shape).long()), is_given=False)
        raise


def refusal(reason: str) -> InputError:
    """The error for a model that cannot be marked."""
    return InputError(f"This model cannot be marked: {reason}.")


def _as_batch(example: Any) -> tuple[Interface, list[Tensor]]:
    batch: list[Tensor] = []
    inputs: list[Input] = []

    def stored(value: Any, name: str) -> Any:
        if apart := taken_apart(value):
            return {FORM: apart[0], "parts": stored(apart[1], name)}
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

    is_call = isinstance(example, Mapping | tuple | list) and not taken_apart(example)
    call = stored(example if is_call else (example,), "arr")
    if not batch:
        raise InputError("The example holds no tensor.")
    arguments, keywords = ([], call) if isinstance(call, dict) else (call, {})
    return Interface(tuple(inputs), arguments, keywords), batch


def _discover(model: nn.Module, interface: Interface, example: list[Tensor], is_given: bool) -> Discovery:
    # Neither two, which may be the classes or channels, nor as many as the example has, which proves nothing.
    rows = 5 if len(example[0]) == 3 else 3
    matrices, batch = matrices_of(model), [tensor[torch.arange(rows) % len(tensor)] for tensor in example]
    resizable = len({len(tensor) for tensor in example}) == 1 and FORM not in str(interface)
    if tokens := invocation_of(model):
        resizable = False  # made-up rows would lack them, and hide the mark's effect
        runs = (t.unfold(-1, len(tokens), 1) for t in example if t.shape[-1] >= len(tokens))
        if not any((each == torch.tensor(tokens)).all(-1).any() for each in runs):
            raise refusal("its adapters never act on the example. Put their alora_invocation_tokens in it")
    with WritesUndone(model.state_dict()) as writes:
        try:
            output, flow, fed = _watch(model, matrices, interface, batch if resizable else example)
        except InputError:  # as on a graph or a list of images, whose rows are not independent examples
            resizable = False
            output, flow, fed = _watch(model, matrices, interface, example)
    heads = _heads(output, len(fed[0]), flow, matrices)
    if not (heads or predictions_in(output)):
        raise refusal("it returns no tensor of real values, by which to keep the mark faint")
    inputs = tuple(
        replace(each, vocabulary=_vocabulary(tensor, flow))
        for each, tensor in zip(interface.inputs, fed, strict=True)
    )
    first = example[0]
    is_real = interface.arguments == [{PLACE: 0}] and first.is_floating_point() and not inputs[0].vocabulary
    is_row = (
        not heads
        and isinstance(output, Tensor)
        and output.ndim == 2
        and len(output) == rows
        and output.shape[1] > 1
    )
    interface = replace(
        interface,
        inputs=inputs,
        classes=output.shape[1] if is_real and is_row and resizable else 0,
        affordable=max(2, rows * AFFORDABLE_VALUES // max(flow.values, 1)) if resizable else 0,
        value_range=_range_of(first) if is_real else None,
        aliases=tied_names(model),
        complex=paired(model),
        written=tuple(writes.written),
        heads=tuple(dict.fromkeys(heads.values())),
    )
    kept = [tensor[:MOST_EXAMPLES] for tensor in example if is_given] if resizable else example
    ordered = {name: _as_used(matrices[name], flow) for name in (*flow.rows, *matrices)}
    counts = {matrices[name].tensor: count for name, count in flow.rows.items()}
    return Discovery(interface, kept, ordered, counts, {*heads, *flow.last_layers(list(tensors_in(output)))})


def _heads(output: Any, rows: int, flow: Dataflow, matrices: dict[str, Matrix]) -> dict[str, str]:
    """The modules of the layers that none follows, if the model's own output cannot show what a mark does.

    That is so for labels, and for a detector's findings: there may be none, and their number changes.
    """
    found = [each for each in tensors_in(output) if each.numel() and not each.is_nested]
    is_listed = isinstance(output, list) or not any(rows in each.shape[:2] for each in found)
    are_findings = is_listed and any(map(flow.is_picked, found)) and not has_class_logits(output)
    if flow.last_layers(found) and not are_findings:
        return {}
    modules = {name: matrices[name].module for name in flow.rows if name not in flow.followed}
    # An adapted layer's output is that of the module which holds both it and its adapter.
    return {n: re.sub(r"\.(base_layer|lora_).*", "", path) for n, path in modules.items() if path is not None}


def _as_used(matrix: Matrix, flow: Dataflow) -> Matrix:
    """A matrix of an unknown kind of layer has its units in columns, if the data was multiplied by it."""
    if matrix.module is None and matrix.kind.exposed and not matrix.kind.stacked:
        return replace(matrix, kind=replace(matrix.kind, transposed=matrix.name in flow.on_the_right))
    return matrix


def _watch(
    model: nn.Module, matrices: dict[str, Matrix], interface: Interface, batch: Batch
) -> tuple[Any, Dataflow, Batch]:
    fed, weights = interface.fitted(model, batch), weights_of(model)
    arguments, keywords = interface.call(fed)
    flow = Dataflow(
        {layer: weights[each.tensor] for layer, each in matrices.items()},
        tensors_in([arguments, keywords]),
        unknown=[layer for layer, each in matrices.items() if each.module is None],
    )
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
