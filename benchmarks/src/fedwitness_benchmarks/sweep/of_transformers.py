"""Architectures of transformers, each with its usual head, two blocks and a width of 64."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.sweep.specimen import ROWS, Specimen

Options = dict[str, Any]
WORDS, TOKENS, SIDE = 128, 16, 32
IMAGE = WORDS - 1  # the token that stands for a patch
# A configuration takes those of these settings that it has.
_SIZES: dict[Any, str] = {
    1: "bos_token_id decoder_start_token_id n_group topk_group first_k_dense_replace n_groups",
    0: "pad_token_id",
    2: "eos_token_id sep_token_id num_hidden_layers n_layer n_layers num_layers num_decoder_layers depth "
    "encoder_layers decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv d_head patch_size",
    SIDE: "image_size moe_intermediate_size shared_expert_intermediate_size projection_dim",
    64: "hidden_size n_embd d_model dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "max_position_embeddings n_positions",
    WORDS: "vocab_size decoder_vocab_size intermediate_size ffn_dim d_ff d_inner hidden_dim "
    "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def _text() -> Options:
    ids = torch.randint(3, WORDS - 4, (ROWS, TOKENS))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _reply() -> Options:
    return {"decoder_input_ids": _text()["input_ids"]}


def _translation() -> Options:
    return _text() | _reply()


def _images() -> Options:
    return {"pixel_values": torch.randn(ROWS, 3, SIDE, SIDE)}


def _clips() -> Options:
    return {"pixel_values": torch.randn(ROWS, 4, 3, SIDE, SIDE)}


def _sound(*shape: int) -> Callable[[], Options]:
    return lambda: {"input_values": torch.randn(ROWS, *shape)}


def _speech() -> Options:
    return {"input_features": torch.randn(ROWS, 80, 32)} | _reply()


def _captions() -> Options:
    return _text() | _images()


def _prompts() -> Options:
    """Text with a place for each of an image's four patches."""
    batch = _captions()
    batch["input_ids"][:, 1:5] = IMAGE
    return batch


def _patch_prompts() -> Options:
    """The same for Qwen2-VL, which takes the patches of all images as one list."""
    batch = _prompts()
    return batch | {
        "pixel_values": torch.randn(ROWS * 16, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * ROWS),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE).long(),
    }


_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
_WAVES: Options = {"conv_dim": [32] * 3, "conv_stride": [5, 4, 4], "conv_kernel": [10, 8, 8]}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4, "mask_time_length": 2}
_STAGES = {"hidden_sizes": [32, 64], "depths": [1, 1]}
_RESNET = {"model_type": "resnet", "embedding_size": 16, "out_features": ["stage2"]} | _STAGES
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}

# For each kind, its usual input, and each class with its further settings and any input of its own.
_KINDS: dict[str, tuple[Callable[[], Options], dict[str, Options]]] = {
    "decoders": (
        _text,
        {
            "BloomForCausalLM": {},
            "CohereForCausalLM": {},
            "FalconForCausalLM": {},
            "Gemma2ForCausalLM": {},
            "GPT2LMHeadModel": {},
            "GPTBigCodeForCausalLM": {},
            "GPTJForCausalLM": {"rotary_dim": 8},
            "GPTNeoXForCausalLM": {},
            "LlamaForCausalLM": {},
            "MistralForCausalLM": {},
            "Olmo2ForCausalLM": {},
            "OPTForCausalLM": {},
            "Phi3ForCausalLM": {},
            "Qwen3ForCausalLM": {},
        },
    ),
    "encoders": (
        _text,
        {
            "AlbertForMaskedLM": {},
            "BertForMaskedLM": {},
            "DebertaV2ForSequenceClassification": {
                "relative_attention": True,
                "pos_att_type": ["c2p", "p2c"],
            },
            "DistilBertForQuestionAnswering": {},
            "ModernBertForMaskedLM": {"cls_token_id": 1},
            "MPNetModel": {},
            "RobertaForTokenClassification": {},
            "XLNetForSequenceClassification": {},
        },
    ),
    "encoder-decoders": (
        _translation,
        {
            "BartForConditionalGeneration": {},
            "M2M100ForConditionalGeneration": {},
            "MarianMTModel": {},
            "T5ForConditionalGeneration": {},
        },
    ),
    "mixtures of experts": (
        _text,
        {
            "DeepseekV3ForCausalLM": _LATENT | {"v_head_dim": 16, "num_key_value_heads": 4},
            "GptOssForCausalLM": {},
            "GraniteMoeForCausalLM": {},
            "Llama4ForCausalLM": {},
            "MixtralForCausalLM": {},
            "OlmoeForCausalLM": {},
            "Qwen2MoeForCausalLM": {},
            "SwitchTransformersForConditionalGeneration": {
                "num_sparse_encoder_layers": 1,
                "num_sparse_decoder_layers": 1,
                "batch": _translation,
            },
        },
    ),
    "state-space and recurrent": (
        _text,
        {
            "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
            "Lfm2ForCausalLM": {"full_attn_idxs": [1]},
            "MambaForCausalLM": {},
            "Mamba2ForCausalLM": {"num_heads": 8, "state_size": 16, "chunk_size": 8},
            "RecurrentGemmaForCausalLM": {"lru_width": 64, "num_hidden_layers": 3},
            "RwkvForCausalLM": {"attention_hidden_size": 64, "rescale_every": 1},
        },
    ),
    "vision": (
        _images,
        {
            "BeitForImageClassification": {"use_relative_position_bias": True},
            "ConvNextV2ForImageClassification": _STAGES | {"num_stages": 2, "patch_size": 4},
            "DetrForObjectDetection": {"backbone_config": _RESNET, "num_queries": 8},
            "Dinov2Model": {},
            "SegformerForSemanticSegmentation": _STAGES
            | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 32},
            "SwinForImageClassification": {
                "depths": [2, 2],
                "num_heads": [2, 4],
                "patch_size": 4,
                "window_size": 4,
                "embed_dim": 32,
            },
            "VideoMAEForVideoClassification": {"num_frames": 4, "batch": _clips},
            "ViTForImageClassification": {},
            "ViTMAEForPreTraining": {
                "patch_size": 8,
                "decoder_hidden_size": 32,
                "decoder_intermediate_size": 64,
                "decoder_num_hidden_layers": 1,
            },
        },
    ),
    "audio": (
        _sound(1600),
        {
            "ASTForAudioClassification": {"max_length": 32, "num_mel_bins": 32, "batch": _sound(32, 32)},
            "EncodecModel": {"num_filters": 4, "codebook_size": 16, "batch": _sound(1, 1600)},
            "HubertForSequenceClassification": _WAVES,
            "Wav2Vec2ForCTC": _WAVES,
            "WhisperForConditionalGeneration": {
                "max_source_positions": 16,
                "max_target_positions": 32,
                "begin_suppress_tokens": None,
                "batch": _speech,
            },
        },
    ),
    "multimodal": (
        _captions,
        {
            "BlipForConditionalGeneration": {},
            "CLIPModel": {},
            "LlavaForConditionalGeneration": {"image_token_index": IMAGE, "batch": _prompts},
            "PaliGemmaForConditionalGeneration": {
                "image_token_index": IMAGE,
                "projection_dim": 64,
                "batch": _prompts,
            },
            "Qwen2VLForConditionalGeneration": {
                "image_token_id": IMAGE,
                "text_config": {"rope_parameters": _ROTARY},
                "batch": _patch_prompts,
            },
            "SiglipModel": {"text_config": {"projection_size": 64}},
        },
    ),
}


def specimens() -> dict[str, Specimen]:
    return {
        name: Specimen(kind, partial(_build, name, options), options.get("batch", usual), _save_pretrained)
        for kind, (usual, classes) in _KINDS.items()
        for name, options in classes.items()
    }


def _build(name: str, options: Options) -> nn.Module:
    architecture = getattr(needs("transformers"), name)
    settings = {key: value for key, value in options.items() if key != "batch"}
    return architecture(architecture.config_class(**_shrunk(architecture.config_class, settings)))


def _shrunk(config: Any, options: Options) -> Options:
    """The settings that make a class of configuration tiny, and those of its parts, with `options`."""
    settings = {name: SIZES[name] for name in config.__dataclass_fields__ if name in SIZES} | options
    for name in config.sub_configs:
        if "model_type" not in (own := options.get(name, {})):
            part = type(getattr(config(), name))
            settings[name] = {"model_type": part.model_type} | _shrunk(part, own)
    return settings


def _save_pretrained(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    return folder
