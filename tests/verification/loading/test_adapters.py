"""Adapters are written by PEFT, and must give the change that PEFT makes when it merges them."""

import copy
import json

import pytest
import torch
from leak_forms import savez
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import load_suspect, suspect_from_tensors

pytestmark = pytest.mark.filterwarnings("ignore")


def adapted(model, targets, **options):
    config = LoraConfig(
        target_modules=targets, init_lora_weights=False, **{"r": 4, "lora_alpha": 4} | options
    )
    return get_peft_model(copy.deepcopy(model), config)


def merged(tuned):
    return copy.deepcopy(tuned).merge_and_unload().state_dict()


def assert_changes(adapters, model, tuned, transposed=()):
    before = model.state_dict()
    changes = {
        name: t - before[name] for name, t in merged(tuned).items() if not torch.equal(t, before[name])
    }
    assert adapters.keys() == changes.keys()
    for name, (up, down, _) in adapters.items():
        change = changes[name].T if any(part in name for part in transposed) else changes[name].flatten(1)
        torch.testing.assert_close(up @ down, change, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_alpha": 12},
        {"lora_alpha": 12, "use_rslora": True},
        {
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 1, r".*0\..*v_proj": 9},
        },
    ],
)
def test_an_adapter_folder(options, language_model, tmp_path):
    model, _ = language_model("llama")
    tuned = adapted(model, ["q_proj", "v_proj", "down_proj", "embed_tokens"], **options)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        suspect = load_suspect(path, merged(tuned))
        assert list(suspect.states) == ["model"] and not suspect.states["model"]
        assert_changes(suspect.adapters["model"], model, tuned, transposed=["embed_tokens"])
        assert not any("scale" in note for note in suspect.notes)


def test_conv1d_layers_have_a_row_for_each_output_too(language_model, tmp_path):
    model, _ = language_model("gpt2")
    tuned = adapted(model, ["c_attn", "c_proj"], lora_alpha=8)
    tuned.save_pretrained(tmp_path, safe_serialization=False)
    assert_changes(load_suspect(tmp_path, merged(tuned)).adapters["model"], model, tuned, transposed=["c_"])


def test_a_peft_state_dict_gives_the_base_and_its_adapters(leaked, template, tmp_path):
    tuned = adapted(leaked, ["conv2", "conv3", "fc"], modules_to_save=["head"])
    tuned.head.modules_to_save["default"].weight.data += 0.01
    leaked.head = tuned.head.modules_to_save["default"]
    torch.save({"state_dict": tuned.state_dict()}, tmp_path / "suspect")
    suspect = load_suspect(tmp_path / "suspect", template)
    torch.testing.assert_close(dict(suspect.states["state_dict"]), dict(leaked.state_dict()))
    assert_changes(suspect.adapters["state_dict"], leaked, tuned)
    assert any("scale as 1" in note for note in suspect.notes)
    with pytest.raises(InputError, match="unmerged adapters"):
        suspect.whole_model("Running")


def test_flowers_keys_lack_the_adapters_name_and_bring_the_head(leaked, template):
    tuned = adapted(leaked, ["conv3", "fc"], modules_to_save=["head"])
    suspect = suspect_from_tensors(get_peft_model_state_dict(tuned), template)
    assert list(suspect.states["model"]) == ["head.weight", "head.bias"]
    assert_changes(suspect.adapters["model"], leaked, tuned)


def test_an_adapter_on_multihead_attention():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(16, 2), "out": nn.Linear(16, 3)})
    tuned = adapted(model, ["attention"])
    suspect = suspect_from_tensors(tuned.state_dict(), model.state_dict())
    assert not suspect.states["model"].missing
    assert_changes(suspect.adapters["model"], model, tuned)


def test_each_of_several_adapters_gets_a_label(leaked, template):
    tuned = adapted(leaked, ["fc"])
    tuned.add_adapter("second", LoraConfig(target_modules=["conv3"], init_lora_weights=False))
    adapters = suspect_from_tensors(tuned.state_dict(), template).adapters
    assert {label: list(changes) for label, changes in adapters.items()} == {
        "model": ["fc.weight"],
        "model (second)": ["conv3.weight"],
    }


def test_an_adapter_for_another_model_is_refused(language_model):
    wider, _ = language_model("llama", hidden_size=48)
    with pytest.raises(InputError, match="adapter for a different architecture"):
        suspect_from_tensors(
            get_peft_model_state_dict(adapted(wider, ["q_proj"])), language_model("llama")[1]
        )


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ("{", "cannot be used"),
        (json.dumps({"lora_alpha": 0}), "cannot be used"),
        (json.dumps({"lora_alpha": 4, "alpha_pattern": {"((.*)*)*x": 1}}), "too intricate"),
    ],
)
def test_a_bad_configuration_hides_no_adapter(config, note, leaked, template, tmp_path):
    tuned = adapted(leaked, ["fc"])
    tuned.save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text(config)
    suspect = load_suspect(tmp_path, template)
    assert_changes(suspect.adapters["model"], leaked, tuned)
    assert any(note in each for each in suspect.notes)


def test_an_adapter_of_nothing_but_nan_is_refused(leaked, template):
    tuned = adapted(leaked, ["fc"])
    tuned.fc.lora_A["default"].weight.data[:] = torch.nan
    with pytest.raises(InputError, match=r"non-finite values .* adapter of fc"):
        suspect_from_tensors(get_peft_model_state_dict(tuned), template)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["k_proj", "down_proj"], "all-linear"])
def test_adapters_in_a_bare_list(targets, language_model, tmp_path):
    model, template = language_model("llama", num_key_value_heads=4)
    tuned = adapted(model, targets)
    savez(tmp_path / "suspect", [t.numpy() for t in get_peft_model_state_dict(tuned).values()])
    wanted = {name.removeprefix("base_model.model.") for name in tuned.base_model.targeted_module_names}
    readings = load_suspect(tmp_path / "suspect", template).adapters.values()
    (right,) = (each for each in readings if {name.removesuffix(".weight") for name in each} == wanted)
    assert_changes(right, model, tuned)
