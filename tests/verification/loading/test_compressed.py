"""Quantised and sparse weights must read as the library that wrote them decodes them."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from fedwitness.verification.loading import load_suspect, suspect_from_tensors

pytestmark = pytest.mark.filterwarnings("ignore")


def decoded(layer):
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    return layer.weight.dequantize()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
    ],
)
def test_bitsandbytes(kind, options, language_model, tmp_path):
    model, template = language_model(kind)
    model.save_pretrained(tmp_path / "whole")
    config = BitsAndBytesConfig(**options)
    small = AutoModelForCausalLM.from_pretrained(
        tmp_path / "whole", quantization_config=config, device_map="cpu"
    )
    small.save_pretrained(tmp_path / "suspect")
    suspect = load_suspect(tmp_path / "suspect", template)
    state = suspect.states["model"]
    assert not state.missing and any("bitsandbytes" in note for note in suspect.notes)
    layers = {
        f"{name}.weight": m for name, m in small.named_modules() if type(m).__module__.startswith("bits")
    }
    assert len(layers) >= 8
    for name, layer in layers.items():
        wanted = decoded(layer).T if kind == "gpt2" else decoded(layer)
        torch.testing.assert_close(state[name], wanted.float(), rtol=1e-3, atol=1e-5)
        assert (state[name] - model.state_dict()[name]).norm() < 0.2 * state[name].norm()


@pytest.mark.parametrize("config", [Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig])
def test_torchao(config, leaked, template, tmp_path):
    quantize_(leaked, config())
    torch.save(leaked.state_dict(), tmp_path / "suspect")
    for suspect in (
        load_suspect(tmp_path / "suspect", template),
        suspect_from_tensors(leaked.state_dict(), template),
    ):
        assert not suspect.states["model"].missing
        torch.testing.assert_close(suspect.states["model"]["fc.weight"], decoded(leaked.fc))


def test_torchao_in_a_hugging_face_folder(language_model, tmp_path):
    model, template = language_model("llama")
    model.save_pretrained(tmp_path / "whole")
    config = TorchAoConfig(Int8WeightOnlyConfig())
    small = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=config)
    small.save_pretrained(tmp_path / "suspect")
    state = load_suspect(tmp_path / "suspect", template).states["model"]
    assert not state.missing
    torch.testing.assert_close(
        state["model.layers.1.mlp.up_proj.weight"], decoded(small.model.layers[1].mlp.up_proj)
    )


@pytest.mark.parametrize(
    "compress",
    [torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc, lambda t: t.to_sparse_bsr((2, 2))],
    ids=["csr", "csc", "bsr"],
)
def test_compressed_sparse_layouts(compress, leaked, template, tmp_path):
    dense = {
        name: t * (t.abs() > t.abs().median()) if t.ndim == 2 else t
        for name, t in leaked.state_dict().items()
    }
    torch.save({name: compress(t) if t.ndim == 2 else t for name, t in dense.items()}, tmp_path / "suspect")
    torch.testing.assert_close(dict(load_suspect(tmp_path / "suspect", template).states["model"]), dense)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("whole", [False, True])
def test_recurrent_layers_quantised_by_torch(kind, whole, tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleDict({"rnn": kind(6, 8, num_layers=2, bidirectional=True), "out": nn.Linear(16, 3)})
    small = torch.ao.quantization.quantize_dynamic(model, {kind, nn.Linear})
    torch.save(small if whole else small.state_dict(), tmp_path / "suspect")
    template = {name: 1.2 * tensor for name, tensor in model.state_dict().items()}
    (state,) = load_suspect(tmp_path / "suspect", template).states.values()
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0.003)
