"""Starting weights that no site can rebuild, and so subtract from its copy to lay the mark bare.

A secret seed would not do. Torch keeps only 32 bits of one, few enough to try them all, and its generator
is linear, so that a copy's weights give its state away.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedwitness.models.building import build_model
from fedwitness.randomness import SecretRandom, gaussian_noise, uniform_noise
from fedwitness.settings.task import ModelSettings
from fedwitness.tensors import State, in_float64

_aten = torch.ops.aten
# Every initialiser of torch.nn.init draws through one of these.
_UNIFORM = (_aten.uniform_, _aten.rand, _aten.rand_like)
_NORMAL = (_aten.normal_, _aten.randn, _aten.randn_like)


def secret_weights(settings: ModelSettings, input_shape: tuple[int, ...], classes: int) -> State:
    """The model's usual initialisation, drawn from the operating system even if its factory sets a seed."""
    with _SecretDraws():
        return dict(build_model(settings, input_shape, classes, SecretRandom().getrandbits(63)).state_dict())


class _SecretDraws(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch would take two seconds to import its compiler

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, kind = func(*args, **(kwargs or {})), func.overloadpacket
        if kind not in _UNIFORM + _NORMAL or not result.is_floating_point() or result.is_meta:
            return result
        # The ends of the interval, or the mean and the deviation. Torch leaves out those at their defaults.
        given = args[1:] if kind in (_aten.uniform_, _aten.normal_) else ()
        first, second = (*given, *(0.0, 1.0)[len(given) :])[:2]
        if kind in _UNIFORM:
            return result.copy_(
                in_float64(lambda part: first + (second - first) * part, uniform_noise(result.shape))
            )
        return result.copy_(gaussian_noise(result.shape, second).add_(first))
