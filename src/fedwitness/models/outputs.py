"""What a model returns, whatever it wraps that in."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from fedwitness.tensors import as_real


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor within nested mappings, sequences and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif is_dataclass(value):
        own = getattr(value, "__dict__", {})  # Gemma 4's configuration raises if some fields are asked for
        names = [field.name for field in fields(value)]
        yield from tensors_in([own[name] if name in own else getattr(value, name, None) for name in names])


def predictions_in(output: Any) -> list[Tensor]:
    """The real values that the model predicts. Beside logits, only boxes and the like are no by-products."""
    logits, members = _logits(output), output.items() if isinstance(output, Mapping) else ()
    further = [each for name, each in members if str(name).startswith("pred_")]
    found = tensors_in(output if logits is None else [logits, further])
    reals = (as_real(each.to_dense()) for each in found if not each.is_nested)
    return [each for each in reals if each.is_floating_point() and each.numel()]


def has_class_logits(output: Any) -> bool:
    """Whether the output names logits over several classes, to which adding a constant changes nothing."""
    logits = _logits(output)
    return logits is not None and logits.ndim > 1 and logits.shape[-1] > 1


def main_scores(output: Any) -> Tensor:
    """A classifier's scores. In training, GoogLeNet and Inception put auxiliary ones after them."""
    return predictions_in(output)[0]


def _logits(output: Any) -> Tensor | None:
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) else None
