"""Undo what llama.cpp's converter does to a model: it renames every tensor, and reorders some rows."""

from dataclasses import replace
from typing import Any

import gguf

from fedwitness.verification.loading.blueprint import Blueprint
from fedwitness.verification.loading.layers import alone, dotted, value_distance
from fedwitness.verification.loading.stored import Stored, Tensors
from fedwitness.verification.loading.tree import Contents

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3")  # their norms scale by 1 + weight, and GGUF stores the sum
_HEAD_COUNTS = {"attn_q": ("head_count",), "attn_k": ("head_count_kv", "head_count")}
_ADAPTER_SIDES = {"weight.lora_a": "lora_A", "weight.lora_b": "lora_B"}
_USUAL_HEAD_SIZES = (64, 128)  # rows: the Llamas, Mistral, TinyLlama and SmolLM all have one of these


def in_torchs_terms(contents: Contents, blueprint: Blueprint) -> Contents:
    """The tensors under the run's names, and in its layout."""
    architecture = contents.metadata.get("general.architecture")
    layers = _layer_names(architecture, blueprint)
    head_sizes, notes = _head_sizes(contents, layers, blueprint)
    tensors: Tensors = {}
    for name, tensor in contents.tensors.items():
        layer, leaf = _split(name)
        own = layers.get(layer, layer)
        if side := _ADAPTER_SIDES.get(leaf):
            if (layer, side) == ("token_embd", "lora_A"):
                tensor = tensor.transposed()
            for size in head_sizes:  # each guess at the size is an adapter of its own
                factor = _unpaired(tensor, layer, size) if side == "lora_B" else tensor
                tensors[dotted(own, side, f"heads of {size}", "weight")] = factor
            continue
        tensor, name = _unpaired(tensor, layer, head_sizes[0]), dotted(own, leaf)
        if architecture in _NORMS_PLUS_ONE and layer.endswith("norm"):
            tensor = tensor.mapped(lambda values: values - 1)
        if (ours := blueprint.own.get(name)) and ours.shape == (1, *tensor.shape):  # GGUF drops a leading 1
            tensor = tensor.mapped(lambda values: values[None], ours.shape)
        tensors.setdefault(name, replace(tensor, may_be_transposed=tensor.ndim == 2 and leaf == "weight"))
    return replace(contents, tensors=tensors, notes=contents.notes + notes)


def _split(name: str) -> tuple[str, str]:
    leaf = next((side for side in _ADAPTER_SIDES if name.endswith(f".{side}")), name.rpartition(".")[2])
    return name[: -len(leaf) - 1], leaf


def _layer_names(architecture: Any, blueprint: Blueprint) -> dict[str, str]:
    """The run's name for each of GGUF's layers."""
    if architecture not in _ARCHITECTURES:
        return {}
    own = list(dict.fromkeys(name.rpartition(".")[0] for name in blueprint.own))
    numbers = [int(part) for layer in own for part in layer.split(".") if part.isdecimal()]
    blocks = min(len(own), 1 + max(numbers, default=0))
    table = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], blocks)
    names: dict[str, str] = {}
    for layer in own:
        parts = layer.split(".")
        # The run's model may wrap a Hugging Face model, or be the backbone of one.
        tails = [".".join(parts[start:]) for start in range(len(parts))]
        spellings = (prefix + tail for tail in tails for prefix in ("", "model.", "transformer."))
        if found := next(filter(None, map(table.get_name, spellings)), None):
            names.setdefault(found, layer)
    return names


def _head_sizes(
    contents: Contents, layers: dict[str, str], blueprint: Blueprint
) -> tuple[list[int], list[str]]:
    """The sizes of head within which the rows of q and k may be reordered (0 if they are not), and notes.

    Llama's are, and some of its relatives'. The file does not say, so values decide if they can.
    """
    is_reordered = contents.metadata.get("general.architecture") == "llama"
    for name, theirs in contents.tensors.items():
        layer, leaf = _split(name)
        if _is_rotary(layer) and theirs.ndim == 2 and leaf != "weight.lora_a":
            break
    else:
        return [0], []
    if not (heads := _heads(layer, contents.metadata)):  # as in an adapter's file
        if not is_reordered:
            return [0], []
        sizes = [size for size in _USUAL_HEAD_SIZES if not theirs.shape[0] % size]
        tried = f"tried heads of {' and '.join(map(str, sizes))} rows" if sizes else "left them as they are"
        return sizes or [0], [f"the file does not say how its query and key rows were reordered: {tried}"]
    size = theirs.shape[0] // heads
    if ours := blueprint.matrices.get(f"{layers.get(layer)}.weight"):
        kept, undone = (value_distance(ours, alone("", t)) for t in (theirs, _unpaired(theirs, layer, size)))
        is_reordered = is_reordered if kept == undone else undone < kept
    return ([size], ["put the query and key rows back in torch's order"]) if is_reordered else ([0], [])


def _is_rotary(layer: str) -> bool:
    return layer.rpartition(".")[2] in _HEAD_COUNTS


def _heads(layer: str, metadata: dict[str, Any]) -> int:
    """The number of heads of a query or key layer; 0 if the file does not give it."""
    keys = _HEAD_COUNTS[layer.rpartition(".")[2]]
    counts = (metadata.get(f"{metadata.get('general.architecture')}.attention.{key}") for key in keys)
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def _unpaired(tensor: Stored, layer: str, head_size: int) -> Stored:
    """The rows in torch's order, which puts a rotary pair half a head apart. GGUF keeps it together."""
    if not (_is_rotary(layer) and head_size and tensor.ndim) or head_size % 2 or tensor.shape[0] % head_size:
        return tensor
    pairs = (-1, head_size // 2, 2)
    return tensor.mapped(lambda rows: rows.unflatten(0, pairs).transpose(1, 2).reshape(rows.shape))
