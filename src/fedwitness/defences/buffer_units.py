"""The units in which buffers are compared: a variance's logarithm, a mean's deviations, another's size."""

from torch import Tensor

from fedwitness.tensors import State

LEAST_VARIANCE = 1e-5  # BatchNorm adds as much before it divides


def is_variance(name: str) -> bool:
    """Whether the buffer is a running variance."""
    return name.endswith("running_var")


def logarithm(variance: Tensor) -> Tensor:
    """The variance's logarithm, which is finite at zero."""
    return (variance.clamp(min=0) + LEAST_VARIANCE).log()


def unit(name: str, buffers: State) -> Tensor:
    """The unit of a buffer that is no variance."""
    variance = buffers.get(name.replace("running_mean", "running_var")) if "running_mean" in name else None
    if variance is None or variance.shape != buffers[name].shape:
        variance = buffers[name].square().mean()
    return (variance.clamp(min=0) + LEAST_VARIANCE).sqrt()


def in_units(before: State, after: State) -> State:
    """The buffers' changes, in units that depend on `before` alone."""
    return {
        name: logarithm(after[name]) - logarithm(old)
        if is_variance(name)
        else (after[name] - old) / unit(name, before)
        for name, old in before.items()
    }


def from_units(before: State, changes: State) -> State:
    """The plain changes for those that `in_units` gave."""
    return {
        name: change.expm1() * logarithm(before[name]).exp()
        if is_variance(name)
        else change * unit(name, before)
        for name, change in changes.items()
    }
