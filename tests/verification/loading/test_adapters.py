"""Adapters are written by PEFT, and must give the change that PEFT makes when it merges them."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import nn

from fedwitness.errors import InputError
from fedwitness.verification.loading import OwnAdapter, load_suspect, suspect_from_tensors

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
    assert any("or else as 1" in note for note in suspect.notes)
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


def test_each_of_several_adapters_on_a_layer_gets_a_label(leaked, template):
    tuned = adapted(leaked, ["conv3", "fc"])
    tuned.add_adapter("second", LoraConfig(r=4, target_modules=["conv3", "fc"], init_lora_weights=False))
    adapters = suspect_from_tensors(tuned.state_dict(), template).adapters
    for changes, name in zip(adapters.values(), ("default", "second"), strict=True):
        for layer in "conv3", "fc":
            assert torch.equal(
                changes[f"{layer}.weight"].down, getattr(tuned, layer).lora_A[name].weight.flatten(1)
            )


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
    with pytest.raises(InputError, match=r"non-finite values .* adapter of .*fc"):
        suspect_from_tensors(get_peft_model_state_dict(tuned), template)


def factors_of(tuned):
    """Each adapted weight's (up, down), and the run's adapters, whose `up` is only a little like it."""
    layers = {
        f"{name}.weight": m for name, m in tuned.base_model.model.named_modules() if hasattr(m, "lora_A")
    }
    pairs = {name: (m.lora_B.default.weight.data, m.lora_A.default.weight.data) for name, m in layers.items()}
    return pairs, {
        name: OwnAdapter(
            up + up.std() * torch.randn_like(up), down + 0.2 * down.std() * torch.randn_like(down), 1.0
        )
        for name, (up, down) in pairs.items()
    }


def in_another_basis(up, down):
    basis = torch.randn(4, 4) + 3 * torch.eye(4)
    return up @ basis, basis.inverse() @ down


def shuffled(pairs):
    tensors = [factor for pair in pairs.values() for factor in in_another_basis(*pair)]
    return {f"{hash((at, 7)):x}": tensors[at] for at in torch.randperm(len(tensors)).tolist()}


def stacked(pairs):
    kinds = {name.split(".")[-2] for name in pairs}
    return {
        f"scan/{kind}/{side}": torch.stack([pair[at].T for name, pair in pairs.items() if kind in name])
        for kind in kinds
        for at, side in enumerate("ba")
    }


TOOLS = {
    "Flower's list": lambda pairs: {
        "arrays": [factor for up, down in pairs.values() for factor in (down, up)]
    },
    "MLX": lambda pairs: {
        f"{n[:-7]}.lora_{side}": t.T for n, pair in pairs.items() for side, t in zip("ba", pair, strict=True)
    },
    "kohya": lambda pairs: {
        f"lora_te_{n[:-7].replace('.', '_')}.lora_{side}.weight": t
        for n, pair in pairs.items()
        for side, t in zip(("up", "down"), pair, strict=True)
    },
    "stacked, as Flax scans": stacked,
    "no names, no order, another basis": shuffled,
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("targets", [["k_proj", "down_proj"], "all-linear"])
def test_the_runs_adapter_under_other_tools_names(tool, targets, language_model):
    model, template = language_model("llama", hidden_size=64, num_key_value_heads=4)
    pairs, own = factors_of(tuned := adapted(model, targets))
    (changes,) = suspect_from_tensors(TOOLS[tool](pairs), template, own).adapters.values()
    assert_changes(changes, model, tuned)


@pytest.mark.parametrize("tool", ["MLX", "kohya"])
def test_a_leakers_own_adapter_under_other_tools_names(tool, language_model):
    model, template = language_model("llama")
    pairs, _ = factors_of(tuned := adapted(model, "all-linear"))
    (changes,) = suspect_from_tensors(TOOLS[tool](pairs), template).adapters.values()
    assert_changes(changes, model, tuned)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_whose_adapters_are_not_merged(dynamo, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    _, own = factors_of(tuned := adapted(model, ["0", "2", "4"]))
    torch.onnx.export(
        tuned.eval(), (torch.rand(1, 48),), tmp_path / "model.onnx", dynamo=dynamo, verbose=False
    )
    suspect = load_suspect(tmp_path / "model.onnx", model.state_dict(), own)
    torch.testing.assert_close(dict(suspect.states["model"]), dict(model.state_dict()))
    assert_changes(suspect.adapters["model"], model, tuned)


def test_adapters_that_were_fused_or_split(language_model):
    model, template = language_model("llama", hidden_size=128)
    pairs, own = factors_of(adapted(model, ["q_proj", "k_proj", "v_proj"]))
    ups, downs = zip(*list(pairs.values())[:3], strict=True)
    fused = {"qkv.lora_A": torch.cat(downs), "qkv.lora_B": torch.block_diag(*ups)}
    own = {name: each._replace(down=pairs[name][1]) for name, each in own.items()}
    changes = suspect_from_tensors(fused, template, own).adapters["model"]
    assert list(changes) == list(pairs)[:3]
    for (up, down, _), wanted in zip(changes.values(), zip(ups, downs, strict=True), strict=True):
        torch.testing.assert_close(up @ down, wanted[0] @ wanted[1])
    whole = torch.cat(ups)
    split = {
        f"{n}.{side}": t for n, up in zip("qkv", ups, strict=True) for side, t in (("a", downs[0]), ("b", up))
    }
    own = {"qkv": OwnAdapter(whole + whole.std() * torch.randn_like(whole), downs[0], 1.0)}
    up, down, _ = suspect_from_tensors(split, {"qkv": torch.randn(len(whole), 128)}, own).adapters["model"][
        "qkv"
    ]
    # A row of four values, half of them noise, cannot always tell where one part ends.
    assert torch.isclose(up @ down, whole @ downs[0], atol=1e-5).all(1).float().mean() > 0.98
