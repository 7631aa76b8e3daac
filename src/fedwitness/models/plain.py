"""A model whose `state_dict` holds only real tensors, which is all that the rest of fedwitness handles."""

from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.models.packed import unpacked
from fedwitness.models.running import borrowed
from fedwitness.tensors import as_real

PAIRED = "_fedwitness_paired"


def plain(model: nn.Module) -> nn.Module:
    """Give the model, or a twin that shares its memory if it has complex or packed tensors, or extra state.

    The twin holds a complex tensor under the same name, with a last axis for the real and imaginary parts.
    """
    model = unpacked(model)
    state = model.state_dict(keep_vars=True)
    if all(isinstance(each, Tensor) and not each.is_complex() for each in state.values()):
        return model
    twin, pairs = hide_extra_state(borrowed(model)), dict[int, Tensor]()
    found = {n: t for n, t in twin.state_dict(keep_vars=True).items() if t.is_complex()}
    for name, tensor in found.items():
        pair = as_real(tensor.detach())
        pair = nn.Parameter(pair, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else pair
        setattr(*_place(twin, name), pairs.setdefault(id(tensor), pair))  # tied tensors stay tied
    setattr(twin, PAIRED, tuple(found))
    twin.register_forward_pre_hook(_show_complex, prepend=True)
    twin.register_forward_hook(_show_pairs, always_call=True)
    return twin


def paired(model: nn.Module) -> tuple[str, ...]:
    """The names of the complex tensors that a `plain` model holds as pairs."""
    return getattr(model, PAIRED, ())


def hide_extra_state(model: nn.Module) -> nn.Module:
    """Have the model's `state_dict` leave out what is no tensor, and `load_state_dict` not miss it."""
    if not all(isinstance(each, Tensor) for each in model.state_dict().values()):
        model.register_state_dict_post_hook(_keep_tensors)
        model.register_load_state_dict_pre_hook(_keep_own_extra_state)
    return model


def _keep_tensors(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    for name in [name for name, each in state.items() if not isinstance(each, Tensor)]:
        del state[name]


def _keep_own_extra_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for path, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            state.setdefault(f"{prefix}{path}{'.' * bool(path)}_extra_state", module.get_extra_state())


def _show_complex(model: nn.Module, _: Any) -> None:
    """An instance's own attribute is found before a parameter of that name."""
    for module, name in (_place(model, each) for each in paired(model)):
        vars(module).pop(name, None)
        vars(module)[name] = torch.view_as_complex(getattr(module, name).contiguous())


def _show_pairs(model: nn.Module, *_: Any) -> None:
    for module, name in (_place(model, each) for each in paired(model)):
        vars(module).pop(name, None)


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
