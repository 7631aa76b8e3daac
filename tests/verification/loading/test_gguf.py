"""The files come from `write_gguf`, which is itself checked against the GGUF loader of transformers."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from fedwitness.errors import InputError
from fedwitness.verification.loading import OwnAdapter, load_suspect
from fedwitness_benchmarks.gguf_export import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore")
MODELS = [("llama", {}), ("llama", {"tie_word_embeddings": True, "attention_bias": True}), ("gpt2", {})]


def worst_error(state, truth):
    assert state.keys() == truth.keys()
    return max(float((state[name] - tensor).norm() / tensor.norm()) for name, tensor in truth.items())


def save(path, architecture, tensors, settings=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(settings).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("quantisation", "rounding"), [("Q8_0", 0.01), ("Q4_0", 0.12)])
def test_transformers_reads_the_same_weights(kind, quantisation, rounding, language_model, tmp_path):
    model, template = language_model(kind)
    path = write_gguf(model.state_dict(), model.config, tmp_path / "model.gguf", quantisation)
    config = model.config if kind == "gpt2" else None  # it would take GPT-2's sizes from the tokeniser
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, config=config, dtype=torch.float32
    )
    assert rounding / 4 < worst_error(theirs.state_dict(), model.state_dict()) < rounding
    suspect = load_suspect(path, template)
    assert worst_error(suspect.states["model"], theirs.state_dict()) == 0
    assert suspect.form == "GGUF" and any(quantisation in note for note in suspect.notes)


@pytest.mark.parametrize(("kind", "options"), MODELS)
def test_a_wrapped_model_in_half_precision(kind, options, language_model, tmp_path):
    model, template = language_model(kind, **options)
    path = write_gguf(model.state_dict(), model.config, tmp_path / "suspect", "F16")
    (state,) = load_suspect(path, {f"net.{name}": t for name, t in template.items()}).states.values()
    assert worst_error(state, model.state_dict(prefix="net.")) < 1e-3


def test_a_relative_of_llama_whose_rows_stay_in_order(language_model, tmp_path):
    model, template = language_model("qwen2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    tensors = {names.get_name(n, (".weight", ".bias")): t for n, t in model.state_dict().items()}
    settings = {"qwen2.attention.head_count": 4, "qwen2.attention.head_count_kv": 2}
    save(tmp_path / "m.gguf", "qwen2", tensors, settings, split_max_tensors=10)
    for path in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        assert worst_error(load_suspect(path, template).states["model"], model.state_dict()) == 0


def test_an_adapter_for_llama_cpp(language_model, tmp_path):
    """Its converter reorders the rows of `up` for q and k, and gives no count of heads."""
    _, template = language_model("llama", hidden_size=128, num_attention_heads=2)
    up, down, name = torch.randn(128, 4), torch.randn(4, 128), "model.layers.1.self_attn.q_proj.weight"
    paired = up.reshape(2, 2, 32, 4).swapaxes(1, 2).reshape(up.shape)
    tensors = {"blk.1.attn_q.weight.lora_a": down, "blk.1.attn_q.weight.lora_b": paired}
    path = save(tmp_path / "suspect", "llama", tensors, {"adapter.lora.alpha": 8.0})
    own = OwnAdapter(up + 0.5 * torch.randn_like(up), down, 2.0)
    change = load_suspect(path, template, {name: own}).adapters["model"][name]
    torch.testing.assert_close(change.up @ change.down, 2 * up @ down, atol=1e-4, rtol=1e-4)


def test_a_header_that_claims_more_than_there_is(language_model, tmp_path):
    model, template = language_model("llama")
    path = write_gguf(model.state_dict(), model.config, tmp_path / "suspect", "Q4_0")
    content = path.read_bytes()
    for damaged in (content[:-100], content[:8] + b"\xff" * 8 + content[16:], content[:16] + b"\xff" * 8):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or damaged"):
            load_suspect(path, template)


def test_the_writer_refuses_what_it_cannot_lay_out(language_model, tmp_path):
    model, template = language_model("qwen2")
    with pytest.raises(InputError, match="not for qwen2"):
        write_gguf(template, model.config, tmp_path / "suspect", "Q8_0")
    model, template = language_model("llama")
    with pytest.raises(InputError, match="no name for score"):
        write_gguf(template | {"score.weight": torch.ones(2, 32)}, model.config, tmp_path / "suspect", "Q8_0")
