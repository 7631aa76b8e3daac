"""`fedwitness attack` on the models of users' own apps: each attack works, or says what it needs."""

import copy

import numpy as np
import pytest
import torch
from models.apps import federate
from models.zoo import keywords, llama, with_lora
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn

import fedwitness
from fedwitness.research.attacks.removal.catalogue import ATTACKS

NET = "from torch.nn import *\nmake = lambda: Sequential(Linear(40, 128), ReLU(), Linear(128, {}))"
NORMED = """from torch.nn import *
normed = lambda: [utils.parametrizations.weight_norm(Linear(40, 64)), ReLU()]
make = lambda: Sequential(*normed(), Linear(64, 128), ReLU(), Linear(128, 4)).double()
"""


def perceptron(outputs):
    return nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, outputs))


def trained_part(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def start(kind, run):
    if kind == "adapter":
        model = with_lora(llama())
        federate(model, keywords(), run, get_peft_model_state_dict, set_peft_model_state_dict, rounds=1)
    elif kind == "tied language model":
        federate(model := llama(tie_word_embeddings=True), keywords(), run, rounds=1)
    elif kind == "regression":
        federate(model := perceptron(1), torch.randn(32, 40), run, rounds=1)
    elif kind == "float64, weight norm":
        exec(NORMED, scope := {})
        federate(model := scope["make"](), torch.randn(32, 40).double(), run, rounds=1, classifier=True)
    elif kind == "half classifier":
        model = perceptron(4).bfloat16()
        federate(model, torch.randn(32, 40).bfloat16(), run, rounds=1, classifier=True)
    else:
        model = perceptron(40)
        model[0].requires_grad_(False)
        federate(model, torch.randn(32, 40), run, trained_part, rounds=1, classifier=True)
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Gives the folder with a kind's run, two clients' copies, its model's code and some rows of data."""
    made = {}

    def folder_of(kind):
        if kind not in made:
            torch.manual_seed(0)
            made[kind] = folder = tmp_path_factory.mktemp("app")
            model = start(kind, folder / "run")
            for number in range(3):
                out = folder / f"{number}.safetensors"
                fedwitness.release(folder / "run", f"client-{number}", out, model=model)
            source = NET.format({"regression": 1, "half classifier": 4}.get(kind, 40))
            (folder / "net.py").write_text(NORMED if "norm" in kind else source)
            np.savez(folder / "rows.npz", x=torch.randn(64, 40).numpy(), y=np.arange(64) % 4)
        return made[kind]

    return folder_of


def attack(cli, folder, name, *options, out="out.safetensors"):
    count = 1 if name not in ATTACKS or ATTACKS[name].copies == 1 else 3
    copies = [folder / f"{number}.safetensors" for number in range(count)]
    (folder / out).unlink(missing_ok=True)
    return cli("attack", name, *copies, "--run", folder / "run", "--out", folder / out, *options)


def forms(path):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(path).items()}


@pytest.mark.parametrize(
    "kind", ["adapter", "tied language model", "regression", "half classifier", "frozen backbone"]
)
def test_attacks_on_the_weights_need_neither_data_nor_code(cli, folders, kind):
    folder = folders(kind)
    before = load_file(folder / "0.safetensors")
    for name in (name for name, each in ATTACKS.items() if each.need() == "weights"):
        outcome = attack(cli, folder, name)
        assert outcome.code == 0, (name, outcome.err)
        assert forms(folder / "out.safetensors") == forms(folder / "0.safetensors")
        after = load_file(folder / "out.safetensors")
        is_idle = kind == "frozen backbone" and name in (
            "low-rank",
            "mix-layers",
        )  # its one layer is the head
        assert is_idle == all(torch.equal(before[key], after[key]) for key in before), name
        if kind == "tied language model":
            assert torch.equal(after["lm_head.weight"], after["model.embed_tokens.weight"])
    attack(cli, folder, "quantise")
    assert fedwitness.trace(folder / "out.safetensors", folder / "run").accused == ["client-0"]


def test_an_attacked_adapter_is_a_folder_that_peft_loads_and_the_next_attack_reads(cli, folders):
    folder = folders("adapter")
    assert attack(cli, folder, "prune-layers", out="pruned").code == 0
    model = PeftModel.from_pretrained(copy.deepcopy(llama()), folder / "pruned")
    factors = [p for name, p in model.named_parameters() if "lora_" in name]
    assert {round(float((p == 0).float().mean()), 1) for p in factors} == {0.5}
    options = "--run", folder / "run", "--out", folder / "rounded"
    assert cli("attack", "quantise", folder / "pruned", *options).code == 0
    refused = cli("attack", "quantise", folder / "rows.npz", *options)
    assert (refused.code, "is not an adapter of this run" in refused.err) == (2, True)


@pytest.mark.parametrize("kind", ["regression", "half classifier", "frozen backbone", "float64, weight norm"])
def test_edits_need_the_models_code_and_only_some_need_data(cli, folders, kind):
    folder = folders(kind)
    model, data = ("--model", f"{folder}/net.py:make"), ("--data", folder / "rows.npz")
    assert "Give --model" in attack(cli, folder, "permute").err
    assert "Give --data" in attack(cli, folder, "project", *model).err
    runs = [("overwrite", ()), ("project", data), ("remove-units", data), ("permute", ())]
    for name, options in [("prune", (*data, "--epochs", 1))] * (kind != "regression") + runs:
        outcome = attack(cli, folder, name, *model, *options)
        assert outcome.code == 0, (name, outcome.err)
    assert forms(folder / "out.safetensors").items() >= forms(folder / "0.safetensors").items()
    assert fedwitness.trace(folder / "out.safetensors", folder / "run").accused == ["client-0"]


@pytest.mark.parametrize(
    ("kind", "name", "cause"),
    [
        ("regression", "fine-tune", "is for classifiers"),
        ("regression", "frame", "is for classifiers"),
        ("adapter", "distil", "is for classifiers"),
        ("adapter", "permute", "copies are adapters"),
        ("tied language model", "overwrite", "tensor of real numbers"),
    ],
)
def test_the_others_say_what_they_need_and_what_works(cli, folders, kind, name, cause):
    outcome = attack(cli, folders(kind), name, "--data", folders(kind) / "rows.npz")
    assert outcome.code == 2 and cause in outcome.err and "work on any model: prune," in outcome.err
    assert not (folders(kind) / "out.safetensors").exists()
