"""LoRA adapters as PEFT builds them. They are recognised by their attributes, so PEFT need not be there."""

import json
import re
from typing import Any

from torch import nn

from fedwitness.errors import InputError
from fedwitness.models.kinds import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_ADAPTER_NAME = re.compile(r"(\.lora_[A-Za-z_]+)\.[^.]+(?=\.weight$|\.bias$|$)")
_KEPT_WHOLE = re.compile(r"\.modules_to_save\.[^.]+")
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer(?=\.|$)")


def adapters_of(model: nn.Module) -> dict[str, Adapter]:
    """Each active adapter, by the name of the frozen module that it modifies."""
    found = {}
    layer: Any
    for path, layer in model.named_modules():
        if isinstance(getattr(layer, "lora_B", None), nn.ModuleDict) and hasattr(layer, "base_layer"):
            active = [name for name in layer.active_adapters if name in layer.lora_B]
            if len(active) > 1 or layer.merged:
                raise InputError(f"{path} has several active adapters, or a merged one. Keep one, unmerged.")
            for name in active:
                up, down = (f"{path}.lora_{side}.{name}.weight" for side in "BA")
                found[f"{path}.base_layer"] = Adapter(up, down, float(layer.scaling[name]))
    return found


def config_of(model: nn.Module) -> bytes | None:
    """What PEFT saves beside the adapter's weights."""
    config = getattr(model, "active_peft_config", None)
    if config is None:
        return None
    return json.dumps(config.to_dict() | {"inference_mode": True}, default=sorted, indent=2).encode()


def saved_name(name: str) -> str:
    """The key in `get_peft_model_state_dict` and in an adapter's file, which leave out the adapter's name."""
    return _KEPT_WHOLE.sub("", _ADAPTER_NAME.sub(r"\1", name))


def merged_name(name: str) -> str:
    """The name in the plain model, into which the adapters have been merged."""
    return _WRAPPING.sub("", saved_name(name))


def survives_merging(name: str) -> bool:
    """Whether the tensor is still there once the adapters are merged."""
    return ".lora_" not in name and ".original_module." not in name
