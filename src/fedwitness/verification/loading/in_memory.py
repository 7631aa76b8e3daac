"""The contents of a state_dict that a caller holds in memory."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwitness.tensors import digest
from fedwitness.verification.loading.limits import Budget
from fedwitness.verification.loading.packed import unpack
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import Contents, flatten


def contents_of(tensors: Mapping[str, Any], budget: Budget) -> tuple[Contents, str]:
    """The contents and their digest. The mapping may be lazy, so none of its tensors is kept."""
    contents = flatten(_described(lambda: tensors), "tensors in memory", budget)
    sha256 = digest(_Values(contents.tensors))
    unpack(contents, budget)
    return contents, sha256


def _described(get: Callable[[], Any]) -> Any:
    """What `get` returns, with each tensor replaced by the way to get it again."""
    value = get()
    if isinstance(value, Tensor | np.ndarray):
        tensor = _plain(value)
        return Stored(tuple(tensor.shape), tensor.dtype, lambda: _plain(get()).cpu())
    if isinstance(value, Mapping):
        return {str(key): _described(partial(value.__getitem__, key)) for key in value}
    if isinstance(value, list | tuple):
        return [_described(partial(value.__getitem__, position)) for position in range(len(value))]
    return None


def _plain(value: Tensor | np.ndarray) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    if tensor.is_quantized or hasattr(tensor, "qdata"):  # by torch or by torchao
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


class _Values(Mapping[str, Tensor]):
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name].read()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
