"""Whatever LoraConfig says, a release is a folder that PEFT loads, and it traces alone and merged."""

import copy
from dataclasses import dataclass, field
from functools import partial

import peft
import pytest
import torch
from models.apps import federate
from models.zoo import Encoder, keywords, llama, mixtral, run_on
from torch import nn

import fedwitness
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.models.adapters import as_saved, saved_name
from fedwitness.models.outputs import predictions_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
WIDE = ["gate_proj", "up_proj", "o_proj"]


def convolutions(groups=1):
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 192, 3, groups=groups), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(192, 4, 1))


def added(base, config):
    base.add_adapter(config)
    return base


@dataclass
class Case:
    options: dict = field(default_factory=dict)
    base: object = llama
    example: object = keywords
    adapt: object = peft.get_peft_model
    shares: str = ""  # a part of every key that messages hold
    frozen: str = "nothing"
    merges: bool = True


def only(*modules, **options):
    return {"target_modules": list(modules)} | options


images, tied = partial(torch.rand, 4, 3, 7, 7), partial(llama, tie_word_embeddings=True)
CASES = {
    "DoRA, rsLoRA, patterns": Case(
        {
            "use_dora": True,
            "use_rslora": True,
            "rank_pattern": {"up_proj": 6},
            "alpha_pattern": {"o_proj": 32},
        }
    ),
    "embeddings": Case(only("embed_tokens"), partial(llama, vocab_size=300)),
    "tied embeddings": Case(
        only("embed_tokens", "lm_head", *WIDE, ensure_weight_tying=True), tied, merges=False
    ),
    "biases, modules_to_save": Case(
        {"bias": "all", "lora_bias": True, "modules_to_save": ["lm_head", "norm"]},
        partial(llama, attention_bias=True, mlp_bias=True),
    ),
    "trainable tokens": Case({"trainable_token_indices": [0, 3, 4]}, tied),
    "convolutions": Case(only("0", "2"), convolutions, images),
    "grouped convolutions": Case(only("2"), partial(convolutions, 2), images, merges=False),
    "packed attention": Case(only("self_attn"), Encoder, partial(torch.randn, 4, 5, 6)),
    "experts": Case(only(target_parameters=EXPERTS), mixtral),
    "experts, inputs first": Case(only(target_parameters=EXPERTS), partial(mixtral, "gpt_oss")),
    "PiSSA": Case({"init_lora_weights": "pissa_niter_4"}),
    "OLoRA": Case({"init_lora_weights": "olora"}),
    "MiCA": Case({"init_lora_weights": "mica"}),
    "KaSA": Case({"kasa_config": peft.KasaConfig()}),
    "block-diagonal": Case(
        {"use_bdlora": peft.BdLoraConfig(["o_proj"], ["gate_proj", "up_proj"], nblocks=2)}
    ),
    "activated": Case(
        {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"},
        example=lambda: {"input_ids": torch.tensor([[5, 6, 7, 8]] * 4)},
        merges=False,
    ),
    "replicated layers": Case({"layer_replication": [(0, 2), (1, 2)]}, merges=False),
    "add_adapter": Case({"modules_to_save": ["lm_head"]}, adapt=added),
    "A frozen, B shared": Case(shares="lora_B", frozen="lora_A"),
    "A local, B shared": Case(shares="lora_B"),
    "B local, A shared": Case(shares="lora_A"),
}


def predicted(model, example):
    with torch.no_grad():
        return predictions_in(run_on(model.eval(), example))[0]


def traced(suspect, run):
    return fedwitness.trace(suspect, run).accused


@pytest.mark.parametrize("name", CASES)
def test_a_release_loads_in_peft_and_leaks_trace(tmp_path, name):
    case, run = CASES[name], tmp_path / "run"
    torch.manual_seed(0)
    base, example = case.base(), case.example()

    def make():
        torch.manual_seed(1)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": WIDE} | case.options)
        model = case.adapt(copy.deepcopy(base), config)
        for key, tensor in model.named_parameters():
            tensor.requires_grad &= case.frozen not in key
        return model

    def shared(model):
        return {key: t for key, t in peft.get_peft_model_state_dict(model).items() if case.shares in key}

    received, own = federate(model := make(), example, run, shared, peft.set_peft_model_state_dict, make=make)
    evidence = Evidence.open(run)
    assert not evidence.of_kind(Drop)
    check_everything(RunFolder.open(run))
    for layer in evidence.layout.carriers:
        key = saved_name(evidence.layout.coded(layer))
        assert not torch.equal(received[0][key], received[1][key])

    folder = fedwitness.release(run, "client-1", tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    model.load_state_dict(evidence.weights(2), strict=False)
    plain, marked = predicted(model, example), predicted(loaded, example)
    assert (marked - plain).norm() < 0.2 * plain.norm()  # a language model's release is marked more, for text
    held, coded = as_saved(loaded.state_dict()), map(evidence.layout.coded, evidence.layout.carriers)
    unmarked = evidence.interface.with_aliases(evidence.adapter_rest() | evidence.weights(2))
    changed = {key for key, tensor in as_saved(unmarked).items() if not tensor.equal(held[key].to(tensor))}
    assert changed >= as_saved(dict.fromkeys(coded)).keys() and all(held[key].ndim > 1 for key in changed)
    assert (
        "tied" in name
        or not changed & as_saved({each.down: 0 for each in evidence.layout.adapters.values()}).keys()
    )
    assert traced(folder, run) == ["client-1"]

    own[2].save_pretrained(tmp_path / "checkpoint")
    assert traced(tmp_path / "checkpoint", run) == ["client-2"]
    if case.merges and case.shares != "lora_A":
        assert traced(loaded.merge_and_unload().state_dict(), run) == ["client-1"]
    elif case.merges:  # a release has no B, so only a site can merge
        assert traced(own[2].merge_and_unload().state_dict(), run) == ["client-2"]


def test_activated_adapters_need_an_example_that_activates_them(tmp_path):
    config = peft.LoraConfig(target_modules=WIDE, alora_invocation_tokens=[0, 0], task_type="CAUSAL_LM")
    with pytest.raises(fedwitness.InputError, match="alora_invocation_tokens"):
        federate(peft.get_peft_model(llama(), config), keywords(), tmp_path / "run")
