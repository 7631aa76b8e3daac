"""The trial copy before round 1."""

import os

import bitsandbytes
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from models.zoo import keywords, llama, with_lora
from runs import small_settings
from server.wrapped import federate
from torch import nn

from fedwitness import InputError, WitnessStrategy, simulate
from fedwitness.evidence.creation import is_run
from fedwitness.evidence.entries import Checkpoint, Start, Strength
from fedwitness.server.opening import open_run
from fedwitness.server.starting import KnownData
from fedwitness.settings import parse_settings
from fedwitness.tensors import norm
from fedwitness.watermark.marker import Marker


def start(folder, model, test_inputs=None, **watermark):
    settings = parse_settings({"device": "cpu", "watermark": watermark})
    data = KnownData(test_inputs=test_inputs)
    return open_run(folder, settings, model, (40,), 3, built_from_settings=False, data=data)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3))


def test_the_trial_copy_is_nobodys_and_leaves_no_trace(tmp_path):
    issuer = start(tmp_path, network())
    with issuer.run as run:
        assert [type(each) for each in run.entries] == [Start, Checkpoint, Strength]
        assert not list(tmp_path.glob(".rehearsal*"))
        marks = [
            c["2.weight"] - issuer.reference["2.weight"]
            for c in (issuer.specimen()[1], issuer.issue("first", 1, "train"))
        ]
    assert norm([marks[0] - marks[1]]) > norm(marks[:1])


def test_a_code_that_is_rounded_away_is_refused_and_the_retry_starts(tmp_path):
    with pytest.raises(InputError, match=r"could not be traced: an untouched trial copy scores \d\."):
        start(tmp_path, network(), budget=1e-12)
    assert not is_run(tmp_path)
    start(tmp_path, network()).run.close()
    assert is_run(tmp_path)


def test_a_mark_that_damages_the_answers_on_real_inputs_is_refused(tmp_path):
    class Gated(nn.Sequential):
        """Inputs beyond those that the mark is fitted to go through a difference of equal layers."""

        def forward(self, x):
            return 30 * self[0](x) + 3e4 * (self[1](far := (x - 5).relu()) - self[2](far))

    torch.manual_seed(0)
    model = Gated(network(), nn.Linear(40, 3), nn.Linear(40, 3))
    model[2].load_state_dict(model[1].state_dict())
    start(tmp_path / "near", model, torch.rand(8, 40)).run.close()
    with pytest.raises(InputError, match="would damage this model"):
        start(tmp_path / "far", model, 6 + torch.rand(8, 40))


def test_the_smallest_models_start_whatever_their_keys(tmp_path, monkeypatch):
    """A glance at one of their layers often falls short, and the whole trace has to decide."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for at in range(20):
        model = nn.Sequential(nn.Linear(40, 6), nn.ReLU(), nn.Linear(6, 3))
        with start(tmp_path / str(at), model).run as run:
            assert run.amplitudes[0]


@pytest.mark.parametrize("way", ["message", "classic", "groups"])
def test_every_kind_of_run_is_rehearsed_and_can_be_retried(way, tmp_path, monkeypatch):
    def run():
        if way == "groups":
            return simulate(small_settings(rounds=1, clients={"count": 2, "groups": 2}), tmp_path)
        return federate(way, tmp_path, rounds=1)

    with monkeypatch.context() as patch:
        patch.setattr(Marker, "_coded", lambda self, _, layer, gain: 1.001 * self._weights[f"{layer}.weight"])
        with pytest.raises(InputError, match="could not be traced"):
            run()
    run()
    assert all('"kind":"copy"' in each.read_text() for each in tmp_path.rglob("ledger.jsonl"))


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.int8])
def test_a_base_that_cannot_be_unpacked_is_refused_with_that_cause(storage, tmp_path):
    model = with_lora(llama())
    for layer in (each.base_layer for each in model.modules() if hasattr(each, "lora_B")):
        weight = layer.weight.data
        if storage == torch.int8:
            layer.weight = nn.Parameter(weight.to(storage), requires_grad=False)
        else:
            packed, _ = bitsandbytes.functional.quantize_4bit(weight, quant_storage=storage)
            layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.forward = lambda x, weight=weight: x @ weight.T
    with pytest.raises(InputError, match="on the unquantised base"):
        WitnessStrategy(FedAvg(), model, example=keywords(), run=tmp_path / "run")
    assert not (tmp_path / "run").exists()
