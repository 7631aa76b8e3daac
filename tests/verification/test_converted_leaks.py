"""Leaks that were converted to another code base's layout: they keep their score, and frame nobody."""

import copy
import math

import pytest
import torch
from models.apps import federate
from models.zoo import keywords, llama, with_lora
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

import fedwitness
from fedwitness.evidence.origins import id_of
from fedwitness.verification.loading import suspect_from_tensors
from fedwitness.verification.statistics.scoring import view_scores
from fedwitness.verification.whitebox.reader import WeightReader
from fedwitness.watermark.keys import Keys

GROUPS, HEAD = 2, 16


def block(state, at):
    kinds = ("q", "k", "v", "o", "gate", "up", "down")
    return [
        next(t for name, t in state.items() if f".{at}." in name and f".{kind}_proj" in name)
        for kind in kinds
    ]


def by_groups(parts):
    return torch.cat([part.unflatten(0, (GROUPS, -1)) for part in parts], 1).flatten(0, 1)


def paired(rows):
    return rows.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


def converted(state, convert):
    """The blocks' matrices as `convert` gives them, and the other tensors, under names that say nothing."""
    tensors = [t for name, t in state.items() if "_proj" not in name]
    tensors += [*convert(*block(state, 0)), *convert(*block(state, 1))]
    return {f"{hash((at, 7)):x}": tensor.contiguous().clone() for at, tensor in enumerate(tensors)}


LAYOUTS = {
    "fused": lambda q, k, v, o, gate, up, down: (torch.cat([q, k, v]), o, torch.cat([gate, up]), down),
    "rotary pairs, by groups, turned": lambda q, k, v, o, gate, up, down: [
        each.T for each in (by_groups([paired(q), paired(k), v]), o, by_groups([gate, up]), down)
    ],
    "two ranks": lambda q, k, v, o, gate, up, down: [
        part
        for t, axis in zip((q, k, v, o, gate, up, down), (0, 0, 0, 1, 0, 0, 1), strict=True)
        for part in t.chunk(2, axis)
    ],
}


@pytest.fixture(scope="module", params=["whole", "adapter"])
def leak(request, tmp_path_factory):
    """A run in which only the blocks' matrices are trained, and client-1's release of it, merged."""
    torch.manual_seed(0)
    base, folder = llama(), tmp_path_factory.mktemp("converted")
    if request.param == "adapter":
        for tensor in base.parameters():  # beside fresh weights, the code would be larger than the base
            tensor.data *= 5 if tensor.ndim > 1 else 1
        model = with_lora(copy.deepcopy(base))
        federate(model, keywords(), folder / "run", get_peft_model_state_dict, set_peft_model_state_dict, 1)
        adapter = fedwitness.release(folder / "run", "client-1", folder / "adapter")
        return folder / "run", PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
    for name, tensor in base.named_parameters():
        tensor.requires_grad = "_proj" in name
    federate(base, keywords(), folder / "run", rounds=1)
    return folder / "run", load_file(
        fedwitness.release(folder / "run", "client-1", folder / "copy", model=base)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_conversion_keeps_the_score_and_its_bundle_holds(leak, layout, tmp_path):
    (run, state), file = leak, tmp_path / "leak.safetensors"
    verifier = fedwitness.Verifier(run)
    save_file(converted(state, LAYOUTS[layout]), file)
    verdict = verifier.trace(file)
    assert verdict.accused == ["client-1"]
    assert verdict.clients[0].score == pytest.approx(verifier.trace(state).clients[0].score, rel=1e-3)
    verifier.bundle(verdict, file, tmp_path / "bundle")
    assert (
        fedwitness.check_verdict(tmp_path / "bundle", file, run / "public-key.pem")[0].accused == "client-1"
    )


def test_units_that_were_shuffled_before_the_conversion(leak):
    run, state = leak
    stream = torch.randperm(64, generator=torch.Generator().manual_seed(0))
    writers = ("o_proj", "down_proj", "norm")
    moved = {n: t[stream] if any(each in n for each in writers) else t[:, stream] for n, t in state.items()}
    plain, verdict = (fedwitness.trace(each, run) for each in (state, converted(moved, LAYOUTS["fused"])))
    assert verdict.accused == ["client-1"]
    assert verdict.clients[0].score > 0.95 * plain.clients[0].score


@pytest.mark.parametrize("leak", ["whole"], indirect=True)
def test_a_wealth_of_candidates_gives_a_forger_nothing(leak, monkeypatch):
    """The file offers each row of a layer 200 times over. Picking by an innocent's code would accuse it."""
    verifier = fedwitness.Verifier(leak[0])
    evidence = verifier.runs[0]
    reader, innocent = WeightReader(evidence, None), evidence.copies.where(client="client-2")[0]
    layer = next(each for each in evidence.layout.carriers if "gate" in each)
    name, unmarked = evidence.layout.weight(layer), evidence.weights(innocent.model)
    noises = evidence.amplitudes[innocent.model][layer] * torch.randn(200, 128, 64)

    def score(state):
        reading = reader.read(reader.locate(state, {}), innocent.model)
        return float(view_scores(evidence.keys, [innocent], {layer: reading[layer]})[0, 0])

    fits = (noises * evidence.keys.code(id_of(innocent), layer).gaussian(128, 64)).sum(2)
    assert score(unmarked | {name: unmarked[name] + noises[fits.argmax(0), torch.arange(128)]}) > 20
    forged = {"wealth": (unmarked[name] + noises).flatten(0, 1)}
    with monkeypatch.context() as keyless:
        for method in "code", "stream":
            keyless.setattr(Keys, method, None)
        (found,) = map(dict, suspect_from_tensors(forged, reader.template, reader.adapters).states.values())
    assert (found[name] - unmarked[name]).norm() < 1.1 * noises[0].norm()
    assert abs(score(found)) < math.sqrt(2 * math.log(1e4))
    assert verifier.trace(forged).accused == []
