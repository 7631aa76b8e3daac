"""Hugging Face language models, rebuilt from their configuration with no code but the library's own."""

import importlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fedwitness.errors import InputError
from fedwitness.models.adapters import merged_name, survives_merging
from fedwitness.overrides import overridden

CONFIG, SOURCE = "config.json", "_name_or_path"
# By these a configuration could have code imported or fetched. The run's weights are never quantised.
_UNSAFE_ENDINGS = ("implementation", "auto_map", "quantization_config", "megatron_config", "megatron_core")


def library(name: str) -> Any:
    """Import `transformers` or `peft`, or raise InputError."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f'This model needs {name}: pip install ".[huggingface]".') from error


def config_of(model: Any) -> bytes | None:
    """The configuration of a causal language model that `transformers` itself defines, adapted or not."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not type(base).__module__.startswith("transformers.models."):
        return None
    if library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING.get(type(base.config), None) is not type(base):
        return None
    config = json.loads(base.config.to_json_string(use_diff=False)) | {SOURCE: base.name_or_path}
    return json.dumps(config, indent=2).encode()


def context_of(model: Any) -> int | None:
    """The most tokens that the model reads at once, if it has a Hugging Face configuration that says so."""
    return getattr(getattr(model, "config", None), "max_position_embeddings", None)


@contextmanager
def _offline() -> Iterator[None]:
    """PEFT imports bitsandbytes if it is there, and that would fetch a kernel from the hub as it loads."""
    library("transformers")
    with (
        overridden(library("huggingface_hub.constants"), HF_HUB_OFFLINE=True),
        overridden(logging.getLogger("bitsandbytes.backends.cpu.ops"), disabled=True),
    ):
        yield


@_offline()
def build(config: bytes, adapter_config: bytes | None, state: Mapping[str, Tensor]) -> nn.Module:
    """The causal language model whose whole state_dict is `state`. It shares those tensors."""
    transformers = library("transformers")
    bars = transformers.utils.logging
    had_bars = bars.is_progress_bar_enabled()
    try:
        bars.disable_progress_bar()  # nothing is being loaded
        settings = transformers.AutoConfig.for_model(**_harmless(config))
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)].from_pretrained(
            None,
            config=settings,
            state_dict={merged_name(name): t for name, t in state.items() if survives_merging(name)},
        )
        if adapter_config:
            model = _adapted(model, _harmless(adapter_config), next(iter(state)).startswith("base_model."))
        model.load_state_dict(state, assign=True)
    except InputError:
        raise
    except Exception as error:  # the library has no exception of its own for a configuration that it refuses
        raise InputError(
            f"transformers cannot build the run's language model: {error!s:.300} Give --model."
        ) from error
    finally:
        if had_bars:
            bars.enable_progress_bar()
    return model.eval()


def _adapted(model: nn.Module, config: dict[str, Any], is_wrapped: bool) -> Any:
    peft = library("peft")
    # The stored weights replace whatever a costly start would compute. MiCA's also decides what is frozen.
    start = "mica" if config.get("init_lora_weights") == "mica" else True
    lora = peft.LoraConfig(**config | {"init_lora_weights": start, "base_model_name_or_path": None})
    return peft.get_peft_model(model, lora) if is_wrapped else peft.inject_adapter_in_model(lora, model)


def _harmless(config: bytes) -> dict[str, Any]:
    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in table.items() if not k.startswith("_") and not k.endswith(_UNSAFE_ENDINGS)}

    return json.loads(config, object_hook=kept)
