"""LoRA adapters as PEFT builds and saves them. They are recognised by their attributes, without PEFT."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.kinds import Adapter, Form
from fedwitness.tensors import State

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of a PeftModel's names, and of the keys in any adapter's folder
TOKENS = ".trainable_tokens_delta."
# These take a part out of the base that depends on data or on chance, so loading cannot take it out again.
UNREPEATABLE = ("corda", "astra", "lora_ga", "pissa_niter")

_ADAPTER_NAME = re.compile(
    r"(?:(\.lora_[A-Za-z_]+|\.trainable_tokens_delta)\.[^.]+|\.default)(?=(?:\.[^.]+)?$)"
    r"|\.modules_to_save\.[^.]+"
)
_WRAPPING = re.compile(r"(?<![^.])base_model\.model\.|(\.token_adapter)?\.base_layer(?=\.|$)")


def lora_layers(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """The path and module of each layer with an active adapter, by the name of the weight that it changes."""
    found = {}
    layer: Any
    for path, layer in model.named_modules():
        if isinstance(getattr(layer, "lora_B", None), nn.ModuleDict) and hasattr(layer, "base_layer"):
            if len(active := _active(layer)) > 1 or layer.merged:
                raise InputError(f"{path} has several active adapters, or a merged one. Keep one, unmerged.")
            base, inside = layer, path
            while hasattr(base, "base_layer"):  # each adapted parameter of a module wraps it once more
                base, inside = base.base_layer, f"{inside}.base_layer"
            usual = "in_proj_weight" if isinstance(base, nn.MultiheadAttention) else "weight"
            if active:
                found[f"{inside}.{getattr(layer, 'parameter_name', usual)}"] = path, layer
    return found


def adapters_of(model: nn.Module) -> dict[str, Adapter]:
    """Each active adapter, by the name of the weight that it changes. `up` is the factor that starts at 0."""
    return {weight: _described(*found) for weight, found in lora_layers(model).items()}


def as_trained(adapter: Adapter, model: nn.Module, trained: Collection[str]) -> Adapter | None:
    """The adapter with its code in a factor that the federation trains, or None if it trains neither."""
    if adapter.up not in trained:
        if adapter.down not in trained:
            return None
        if adapter.form == "split A":
            raise InputError(f"{adapter.a} is block-diagonal, and cannot be marked. Train and share B too.")
        adapter = replace(
            adapter, up=adapter.down, down=adapter.up, flipped=not adapter.flipped, diagonal=None
        )
    return replace(
        adapter, local=adapter.down not in trained and model.get_parameter(adapter.down).requires_grad
    )


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_B or name in layer.lora_embedding_B]


def _described(path: str, layer: Any) -> Adapter:
    (name,) = _active(layer)
    scale = float(layer.scaling[name])
    if name in layer.lora_embedding_B:
        return Adapter(
            f"{path}.lora_embedding_A.{name}", f"{path}.lora_embedding_B.{name}", scale, flipped=True
        )
    b, a = layer.lora_B[name], layer.lora_A[name]
    counts: dict[Form, int] = {
        "experts": getattr(layer, "num_experts", 1),
        "split B": getattr(b, "nblocks", 1) * getattr(b, "groups", 1),
        "split A": getattr(a, "nblocks", 1),
    }
    form, parts = max(counts.items(), key=lambda each: each[1])
    return Adapter(
        f"{path}.lora_B.{name}.weight",
        f"{path}.lora_A.{name}.weight",
        scale,
        form=form if parts > 1 else "plain",
        parts=parts,
        diagonal=f"{path}.lora_diag.{name}" if name in getattr(layer, "lora_diag", ()) else None,
    )


def _active_name(model: nn.Module) -> str | None:
    """The active adapter, if `get_peft_model`, `add_adapter` or `inject_adapter_in_model` gave one."""
    configs = getattr(model, "peft_config", None) or {}
    active = (name for _, layer in lora_layers(model).values() for name in _active(layer))
    name = next(active, next(iter(configs), None))
    # What a prompt's folder holds is computed by the model, and is none of its tensors.
    return name if name in configs and not configs[name].is_prompt_learning else None


def config_of(model: Any) -> bytes | None:
    """What PEFT saves beside the adapter's weights, or None if the model is no adapted one."""
    name = _active_name(model)
    return _as_file(model.peft_config[name].to_dict() | {"inference_mode": True}) if name else None


def invocation_of(model: Any) -> list[int]:
    """The tokens after which activated LoRA's adapters act. Empty for any other model."""
    name = _active_name(model)
    return list((name and getattr(model.peft_config[name], "alora_invocation_tokens", None)) or ())


def self_contained(config: bytes, base: Callable[[], State]) -> tuple[bytes, State]:
    """The configuration for a folder, and the tensors of the `base` without which it would load wrongly."""
    settings = json.loads(config)
    if not str(settings.get("init_lora_weights")).startswith(UNREPEATABLE):
        return config, {}
    adapted = {name: tensor for name, tensor in base().items() if ".base_layer." in name}
    return _as_file(settings | {"init_lora_weights": True}), adapted


def _as_file(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, default=sorted, indent=2).encode()


def own_names(model: nn.Module) -> set[str]:
    """The names of the tensors that the active adapter brings, the modules that it saves among them."""
    active = _active_name(model)
    return {
        n for n in (model.state_dict() if active else ()) if saved_name(n) != n and active in n.split(".")
    }


def saved_name(name: str) -> str:
    """The key in `get_peft_model_state_dict`, which leaves out the adapter's name."""
    return _ADAPTER_NAME.sub(r"\1", name).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def as_saved(state: Mapping[str, Tensor]) -> State:
    """The tensors under their keys in an adapter's folder."""
    return {("" if n.startswith(PREFIX) else PREFIX) + saved_name(n): tensor for n, tensor in state.items()}


def merged_name(name: str) -> str:
    """The name in the plain model, into which the adapters have been merged."""
    return _WRAPPING.sub("", saved_name(name))


def survives_merging(name: str) -> bool:
    """Whether the tensor is still there once the adapters are merged."""
    return ".lora_" not in name and ".original_module." not in name
