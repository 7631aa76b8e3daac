"""A suspect's model as a mapping that decodes each tensor when it is asked for."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from fedwitness.errors import FedwitnessError, InputError
from fedwitness.verification.loading.encodings import weight_norm_factor
from fedwitness.verification.loading.finding.template import Template
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import printable

_DETAIL = 160  # characters of a library's own message: two lines of a terminal


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading `source` into an `InputError` that names it and the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _Explained:
        raise
    except InputError as error:
        raise _Explained(f"Cannot use {source}: {error}") from None
    except FedwitnessError:  # a lazy template reads the run's evidence, which may fail its own check
        raise
    except OSError as error:
        raise _Explained(f"Cannot read {source}: {error.strerror or error}.") from None
    except MemoryError:
        raise _Explained(
            f"Cannot use {source}: a part of it does not fit in this machine's memory."
        ) from None
    except Exception as error:  # the parsers underneath fail in every possible way on damaged bytes
        detail = printable(f"{type(error).__name__}: {error}".partition("\n")[0][:_DETAIL])
        raise _Explained(f"Cannot use {source}: it is truncated or damaged ({detail}).") from error


class _Explained(InputError):
    """An error that already names the suspect."""


class SuspectState(Mapping[str, Tensor]):
    """The tensors that could be placed, under the template's names and in its order.

    Each access gives a tensor on the CPU at the suspect's own widths, which the caller must not change:
    finite float32, or float64 where that alone can hold the values, or the template's type for counters.
    It raises `InputError` if it meets damage.
    """

    def __init__(self, template: Template, placed: Tensors, source: str) -> None:
        self._source = source
        self._ours = ours = template.own
        self._tensors: Tensors = {}
        lengths = {plain.name: ours[own].shape for own, plain in template.plain_names.items() if plain.factor}
        # Exporters drop counters, masks and biases of zeros, which hold nothing learnt.
        is_whole = all(name in placed or _is_zero_bias(tensor) for name, tensor in template.floats.items())
        for own, (name, factor) in template.plain_names.items():
            if tensor := placed.get(name):
                if factor is not None:
                    tensor = weight_norm_factor(tensor, factor, lengths[name])
                self._tensors[own] = tensor
            elif is_whole:
                self._tensors[own] = ours[own]

    def __getitem__(self, name: str) -> Tensor:
        stored, ours = self._tensors[name], self._ours[name]
        with explained(self._source):
            tensor = stored.read()
            if not ours.dtype.is_floating_point:
                if tensor.is_floating_point():  # FedAvg makes counters fractional
                    tensor = tensor.double().nan_to_num(0, 0, 0).round()
                return tensor.reshape(ours.shape).to(ours.dtype, copy=True)
            tensor = tensor.to(_type_for(tensor)).contiguous()
            if _is_finite(tensor) or not _is_finite(ours.values()):  # a mask holds infinities by design
                return tensor
            return finite_part(tensor, name)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of `self[name]`, without reading it."""
        ours = self._ours[name]
        return self._tensors[name].shape if ours.dtype.is_floating_point else ours.shape

    @property
    def missing(self) -> list[str]:
        """The template's tensors that this state lacks."""
        return [name for name in self._ours if name not in self._tensors]


def finite_part(tensor: Tensor, name: str) -> Tensor:
    """The tensor with zeros, as if pruned, for its NaN and infinities. A dead unit can hold those for free.

    Raises InputError for a matrix that has nothing else.
    """
    if tensor.ndim > 1 and not tensor.isfinite().any():
        raise InputError(f"it has only non-finite values (NaN or infinity) in {name}.")
    return tensor.nan_to_num(0, 0, 0)


def _is_zero_bias(tensor: Stored) -> bool:
    return tensor.ndim == 1 and not tensor.read().any()


def _type_for(tensor: Tensor) -> torch.dtype:
    """Float32, unless a value would overflow or lose digits there, as those of rescaled layers can."""
    if tensor.dtype != torch.float64:
        return torch.float32
    sizes, single = tensor.abs(), torch.finfo(torch.float32)
    outside = (sizes > single.max) & sizes.isfinite() | (sizes < single.tiny) & (sizes > 0)
    return torch.float64 if outside.any() else torch.float32


def _is_finite(tensor: Tensor) -> bool:
    """Whether all values are finite. The extremes tell, and need no second tensor of the same size."""
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())
