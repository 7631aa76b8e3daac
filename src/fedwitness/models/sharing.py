"""Which of a model's tensors an app's messages hold: all, a head, adapters, or all but some local layers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedwitness.errors import InputError
from fedwitness.models.adapters import adapters_of, own_names, saved_name
from fedwitness.models.interface import Interface
from fedwitness.models.packed import Unpacked
from fedwitness.tensors import State, trainable_names

HALF = (torch.float16, torch.bfloat16)


def usually_shared(model: nn.Module) -> list[str]:
    """The names of the tensors that an app is expected to send, before its first message is seen."""
    return trainable_names(model) if adapters_of(model) else list(model.state_dict())


def split_state(
    model: nn.Module, interface: Interface, shared: Sequence[str]
) -> tuple[Interface, State, State]:
    """The interface with what it shares, the shared tensors, and the rest. They use the model's memory."""
    whole = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
    narrow = {
        name: str(whole[name].dtype).removeprefix("torch.") for name in shared if whole[name].dtype in HALF
    }
    # NumPy has no bfloat16, so Flower apps send it as float32.
    state = {name: whole[name].float() if narrow.get(name) == "bfloat16" else whole[name] for name in shared}
    base = {name: t for name, t in whole.items() if name not in state and name not in interface.aliases}
    return (
        replace(interface, tensors=tuple(whole) if len(state) < len(whole) else (), narrow=narrow),
        state,
        base,
    )


def keys_by_name(names: Collection[str], keys: Collection[str]) -> dict[str, str] | None:
    """For each key's name in the model, the key. None unless all keys are names, or all PEFT's for them."""
    if all(key in names for key in keys):
        return {key: key for key in keys}
    saved = {saved_name(name): name for name in names}
    return {saved[key]: key for key in keys} if all(key in saved for key in keys) else None


def shared_in(model: nn.Module, sent: Mapping[str, Tensor]) -> list[str]:
    """The model's names for the arrays that an app sends, in their order."""
    whole = model.state_dict()

    def fits(name: str, tensor: Tensor) -> bool:
        return whole[name].shape == tensor.shape or whole[name].numel() == tensor.numel() == 1

    def matches(names: Sequence[str]) -> bool:
        return len(names) == len(sent) and all(map(fits, names, sent.values()))

    # PEFT's keys do not say which adapter is meant, so the active one's names come last, and prevail.
    if (named := keys_by_name(sorted(whole, key=own_names(model).__contains__), sent)) and matches(
        list(named)
    ):
        return list(named)
    readings = [names for names in _readings(model, list(sent)) if matches(names)]
    # Failing those, the arrays in order among the model's, as early and as late as they fit.
    for step in (1, -1) if not readings else ():
        left = iter(list(whole)[::step])
        found = [next((n for n in left if fits(n, tensor)), "") for tensor in list(sent.values())[::step]]
        readings += [found[::step]] * all(found)
    distinct = list(dict.fromkeys(map(tuple, readings)))
    if len(distinct) > 1:
        distinct = [names for names in distinct if all(map(_equal, map(whole.get, names), sent.values()))]
    if not distinct and len(sent) > len(whole) and any(isinstance(m, Unpacked) for m in model.modules()):
        raise InputError(
            "A quantised base cannot be averaged. Send only what `get_peft_model_state_dict` gives."
        )
    if len(distinct) != 1:
        raise InputError(
            f"The strategy sends {len(sent)} arrays, which "
            f"{'could be several sets of' if readings else 'are not'} the model's {len(whole)} tensors or a "
            "part of them. Send them under the names in its state_dict, or start from the model's own values."
        )
    return list(distinct[0])


def _readings(model: nn.Module, keys: list[str]) -> Iterator[list[str]]:
    """The parts of a model that apps commonly send."""
    whole = list(model.state_dict())
    if len(keys) == len(whole):
        yield whole
        return
    yield from usual_parts(model)
    for path, _ in model.named_modules():  # one module's own state_dict
        if {f"{path}.{key}" for key in keys} <= set(whole):
            yield [f"{path}.{key}" for key in keys]


def usual_parts(model: nn.Module) -> list[list[str]]:
    """The names of what is trained, of all parameters, and of all but the normalisation layers."""
    norms = {name for name, module in model.named_modules() if isinstance(module, _NormBase)}
    return [
        trainable_names(model),
        [name for name, _ in model.named_parameters()],
        [name for name in model.state_dict() if name.rpartition(".")[0] not in norms],
    ]


def _equal(ours: Tensor | None, theirs: Tensor) -> bool:
    return ours is not None and torch.equal(ours.cpu().to(theirs.dtype).flatten(), theirs.flatten())
