"""From settings to a model that is known to fit the data."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.builtin import BUILT_IN
from fedwitness.models.evaluation import device_of, dtype_of, evaluating
from fedwitness.models.factory import call_factory
from fedwitness.models.plain import hide_extra_state, load_state
from fedwitness.settings.task import ModelSettings

CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
MAX_BUILT_IN_PARAMETERS = 10**9  # 4 GB, of which a round holds several copies


def build_model(
    settings: ModelSettings, input_shape: tuple[int, ...], classes: int, seed: int = 0
) -> nn.Module:
    """A model on the CPU, initialised from `seed`. Torch's global random state is left as it was."""
    input_shape = tuple(input_shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if settings.factory:
            model = call_factory(settings.factory, settings.folder).cpu()
        else:
            model = _built_in(settings.name or "small-cnn", input_shape, classes)
        head = _try_out(model, input_shape, classes)
    if settings.weights:
        _load_weights(model, settings.weights)
    if settings.freeze_backbone:
        _freeze_backbone(model, head)
    return hide_extra_state(model)


def _built_in(name: str, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    with torch.device("meta"):
        size = sum(each.numel() for each in BUILT_IN[name](input_shape, classes).parameters())
    if size > MAX_BUILT_IN_PARAMETERS:
        raise InputError(
            f"{name} would have {size:,} parameters for inputs of shape {input_shape} and {classes:,} "
            f"classes. The limit is {MAX_BUILT_IN_PARAMETERS:,}. Use smaller inputs, or your own "
            "model.factory."
        )
    return BUILT_IN[name](input_shape, classes)


def _try_out(model: nn.Module, input_shape: tuple[int, ...], classes: int) -> nn.Module | None:
    """Check that the model scores a batch, and return the last Linear layer to run."""
    ran: list[nn.Module] = []
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.append(layer)) for layer in linears]
    try:
        with evaluating(model):
            scores = model(torch.rand(2, *input_shape, device=device_of(model), dtype=dtype_of(model)))
    except Exception as error:
        raise InputError(
            f"The model does not accept float32 inputs of shape {input_shape}: {error}\n"
            "For images, data.size and data.channels change their shape."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != 2:
        found = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(f"The model must return one row of class scores an input; for 2 it gave {found}.")
    if scores.shape[1] < classes:
        hint = " If the labels start at 1, take 1 off each." if scores.shape[1] == classes - 1 else ""
        raise InputError(
            f"The model has {scores.shape[1]} outputs, but the data has {classes} classes: labels count from "
            f"0, and its highest is {classes - 1}.{hint}"
        )
    return ran[-1] if ran else None


def _load_weights(model: nn.Module, path: Path) -> None:
    state: Any
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # a safetensors header, whatever the file is called
                state = safetensors.torch.load_file(path)
            else:
                file.seek(0)
                state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a safetensors file or a plain state_dict. Pickled objects are never loaded."
        ) from error
    except Exception as error:  # damaged files fail in torch's readers with errors of many types
        raise InputError(f"Cannot read the weights in {path}: {error}") from error
    try:
        state = next((state[key] for key in CHECKPOINT_KEYS if isinstance(state.get(key), Mapping)), state)
        if state.keys() != model.state_dict().keys():
            for wrapper in ("_orig_mod.", "module."):  # torch.compile, DataParallel
                nn.modules.utils.consume_prefix_in_state_dict_if_present(state, wrapper)
        load_state(model, state)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise InputError(f"The weights in {path} do not fit the model: {error!s:.1000}") from error


def _freeze_backbone(model: nn.Module, head: nn.Module | None) -> None:
    if head is None:
        raise InputError("model.freeze_backbone needs a model with a Linear layer to train.")
    model.requires_grad_(False)
    head.requires_grad_(True)
    # A partial on the instance keeps the model's class and keys, and follows it through deepcopy.
    model.train = partial(_stay_in_eval, model)  # type: ignore[method-assign]
    model.eval()


def _stay_in_eval(model: nn.Module, mode: bool = True) -> nn.Module:
    return type(model).train(model, False)
