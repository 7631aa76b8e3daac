"""A model whose `state_dict` holds only real tensors, which is all that the rest of fedwitness handles."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.packed import unpacked
from fedwitness.models.running import borrowed
from fedwitness.tensors import as_real

PAIRED = "_fedwitness_paired"


def plain(model: nn.Module) -> nn.Module:
    """Give the model, or a twin that shares its memory if its state is not all plain real tensors.

    The twin holds a complex tensor under the same name, with a last axis for the real and imaginary parts.
    """
    model = unpacked(model)
    state = model.state_dict(keep_vars=True)
    if all(isinstance(each, Tensor) and not each.is_complex() and _is_dense(each) for each in state.values()):
        return model
    if sparse := [name for name, each in model.named_parameters() if not _is_dense(each)]:
        raise InputError(
            f"{sparse[0]} is a sparse parameter, which no message can hold. Keep it dense, with a mask."
        )
    twin, pairs = hide_extra_state(borrowed(model)), dict[int, Tensor]()
    for name, buffer in list(twin.named_buffers(remove_duplicate=False)):
        if not _is_dense(buffer):  # such as a graph, which no message or file can hold
            module, attribute = _place(twin, name)
            module.register_buffer(attribute, buffer, persistent=False)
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


def load_state(model: nn.Module, state: Mapping[str, Tensor], **options: bool) -> None:
    """`load_state_dict`, with the modules' own versions unless the state has some: MNASNet insists on one."""
    own = model.state_dict()
    # BatchNorm does without its counter only in a state of no version.
    versioned = OrderedDict({n: t for n, t in own.items() if n.endswith("num_batches_tracked")}, **state)
    vars(versioned).update(vars(own) | getattr(state, "__dict__", {}))
    model.load_state_dict(versioned, **options)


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


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
