"""Write a Hugging Face Llama or GPT-2 as a leaker would for llama.cpp: renamed, reordered and quantised.

The weights are laid out as llama.cpp's converter lays them out. Only a server needs the tokeniser.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gguf
import torch
from torch import Tensor

from fedwitness.errors import InputError

_Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}
_EMBEDDING, _OUTPUT, _POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"
_GPT2_EXPANSION = 4  # the width of its MLP over that of the model, where the configuration gives none


def write_gguf(
    state: Mapping[str, Tensor],
    config: Any,
    path: Path,
    quantisation: Literal["F16", "Q8_0", "Q4_0"],
    tokenizer: Any = None,
) -> Path:
    """`state` is the state_dict of a causal language model, with any adapters merged; `config` is its own.

    A `tokenizer` must be GPT-2's or SmolLM's.
    """
    if config.model_type not in _ARCHITECTURES:
        raise InputError(f"GGUF is written for {' and '.join(_ARCHITECTURES)}, not for {config.model_type}.")
    tensors = _renamed(state, config)
    if _OUTPUT in tensors and torch.equal(tensors[_OUTPUT], tensors[_EMBEDDING]):
        del tensors[_OUTPUT]  # tied weights are stored once
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, config)
    _add_tokenizer(writer, tokenizer, config) if tokenizer else writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantisation}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    head = _OUTPUT if _OUTPUT in tensors else _EMBEDDING
    for name, tensor in tensors.items():
        kind = _type_of(name, tensor, getattr(_Type, quantisation), is_head=name == head)
        values = _laid_out(name, tensor.detach().cpu().float(), config).contiguous().numpy()
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = _Type.F16  # a row must be whole blocks
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _renamed(state: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    table = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    tensors = {}
    for own, tensor in state.items():
        if (name := table.get_name(own, try_suffixes=(".weight", ".bias"))) is None:
            raise InputError(f"GGUF has no name for {own}. Merge any adapters first.")
        tensors[name] = tensor
    return tensors


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or _GPT2_EXPANSION * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    # transformers 5 moved the rotary settings into a table.
    writer.add_rope_freq_base(getattr(config, "rope_parameters", vars(config))["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, config: Any) -> None:
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if config.model_type == "gpt2" else "smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in range(config.vocab_size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _type_of(name: str, tensor: Tensor, wanted: _Type, *, is_head: bool) -> _Type:
    if tensor.ndim == 1 or name == _POSITIONS:
        return _Type.F32
    # llama.cpp keeps the head at 6 or 8 bits, and the gguf package can write only the latter.
    return _Type.Q8_0 if is_head and wanted == _Type.Q4_0 else wanted


def _laid_out(name: str, tensor: Tensor, config: Any) -> Tensor:
    if config.model_type == "gpt2":  # its blocks use Conv1D, which stores (inputs, outputs)
        return tensor.T if name.startswith("blk.") and tensor.ndim == 2 else tensor
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    if count := heads.get(name.split(".")[-2]):
        # Rotary attention turns rows in pairs. torch keeps a pair half a head apart, and llama.cpp together.
        return tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
    return tensor
