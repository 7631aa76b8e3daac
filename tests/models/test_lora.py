"""A federation of adapters, under PEFT's keys, and the forms in which they leak."""

import copy
import json

import pytest
import torch
from models.apps import federate, step
from models.zoo import gpt2, keywords, llama, with_lora
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

import fedwitness
from fedwitness.evidence.reading import Evidence


@pytest.fixture(scope="module", params=[llama, gpt2])
def tuned(request, tmp_path_factory):
    torch.manual_seed(0)
    base, run = request.param(), tmp_path_factory.mktemp("lora") / "run"
    model = with_lora(copy.deepcopy(base), fan_in_fan_out=request.param is gpt2)
    received, own = federate(model, keywords(), run, get_peft_model_state_dict, set_peft_model_state_dict)
    for client in ("client-0", "client-1"):
        fedwitness.release(run, client, run.parent / client)
    return base, run, received, own


def released(tuned, client="client-1"):
    base, run, *_ = tuned
    return PeftModel.from_pretrained(copy.deepcopy(base), run.parent / client, is_trainable=True)


def factors(model):
    return [
        (m.lora_B.default.weight.data, m.lora_A.default.weight.data)
        for m in model.modules()
        if hasattr(m, "lora_B")
    ]


def test_only_adapters_travel_and_the_base_is_stored_once(tuned):
    base, run, received, _ = tuned
    assert all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in received[0])
    evidence = Evidence.open(run)
    assert all(evidence.amplitudes[0].values()) and evidence.layout.marked_share == 1
    whole = 4 * sum(p.numel() for p in base.parameters())
    assert sum(f.stat().st_size > whole / 2 for f in run.rglob("*")) == 1


def test_a_training_copy_is_traced_as_it_was_received(tuned):
    _, run, received, _ = tuned
    verdict = fedwitness.trace(received[2], run)
    assert (verdict.accused, verdict.round) == (["client-2"], 2)


def test_a_training_copy_is_traced_after_training_and_merging(tuned):
    _, run, _, own = tuned
    verdict = fedwitness.trace(copy.deepcopy(own[2]).merge_and_unload().state_dict(), run)
    assert (verdict.accused, verdict.clients[0].basis) == (["client-2"], "proved")


def in_another_basis(model):
    for up, down in factors(model):
        basis = torch.randn(len(down), len(down)) + 3 * torch.eye(len(down))
        up.copy_(up @ basis), down.copy_(basis.inverse() @ down)
    return model


def with_extreme_factors(model):
    for up, down in factors(model.double()):
        scales = torch.randint(-500, 500, (len(down),)).double().exp2()
        up.mul_(scales), down.div_(scales[:, None])
    return model


def at_half_rank(model):
    for up, down in factors(model):
        left, sizes, right = torch.linalg.svd(up @ down, full_matrices=False)
        up.copy_(left[:, :4] * sizes[:4] * torch.tensor([1, 1, 0, 0])), down.copy_(right[:4])
    return model


def tuned_further(model):
    for _ in range(3):
        step(model, keywords(), 0.01)
    return model


LEAKS = {
    "adapter": lambda model: model,
    "another basis": in_another_basis,
    "extreme factors": with_extreme_factors,
    "half rank": at_half_rank,
    "tuned": tuned_further,
    "merged": lambda model: model.merge_and_unload(),
    "merged, bfloat16": lambda model: model.merge_and_unload().bfloat16(),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_released_adapter_is_traced(tuned, tmp_path, cli, leak):
    LEAKS[leak](released(tuned)).save_pretrained(tmp_path)
    verdict = json.loads(cli("trace", tmp_path, "--run", tuned[1], "--json").out)
    assert (verdict["accused"], verdict["clients"][0]["basis"]) == (["client-1"], "proved")


@pytest.mark.parametrize("merged", [False, True])
def test_a_rescaled_layer_is_traced_with_its_adapter(tuned, merged):
    model = released(tuned).double()
    for layer in (each for each in model.modules() if hasattr(each, "lora_B")):
        rows, columns = (
            torch.randint(-200, 200, (n,)).double().exp2() for n in (layer.out_features, layer.in_features)
        )
        weight = layer.base_layer.weight.data
        (weight.T if layer.fan_in_fan_out else weight).mul_(rows[:, None] * columns)
        layer.lora_B.default.weight.data.mul_(rows[:, None]), layer.lora_A.default.weight.data.mul_(columns)
    state = (model.merge_and_unload() if merged else model).state_dict()
    assert fedwitness.trace(state, tuned[1]).accused == ["client-1"]


@pytest.mark.parametrize("form", [lambda model: model, in_another_basis])
def test_a_sites_adapter_resembles_the_run_however_far_training_moved_it(tuned, tmp_path, form):
    model = copy.deepcopy(tuned[3][2])
    for up, down in factors(model):
        up.normal_(), down.add_(torch.randn_like(down), alpha=float(down.std()))
    form(model).save_pretrained(tmp_path / "own")
    assert fedwitness.trace(tmp_path / "own", tuned[1]).verdict == "inconclusive"
    for _, down in factors(model):
        down.normal_()
    model.save_pretrained(tmp_path / "strangers")
    assert fedwitness.trace(tmp_path / "strangers", tuned[1]).verdict == "no-match"


def test_a_mean_names_both_and_the_public_base_nobody(tuned):
    base, run, *_ = tuned
    first, second = (
        released(tuned, name).merge_and_unload().state_dict() for name in ("client-0", "client-1")
    )
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert sorted(fedwitness.trace(mean, run).accused) == ["client-0", "client-1"]
    assert fedwitness.trace(base.state_dict(), run).accused == []


def test_a_release_replaces_no_other_folder(tuned, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(fedwitness.InputError, match="left as it is"):
        fedwitness.release(tuned[1], "client-1", tmp_path)
