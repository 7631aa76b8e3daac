"""Whatever a model takes, returns and is made of, its copies are faintly marked and traced."""

import copy

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from models.apps import federate, load, step
from models.zoo import ZOO, build, perceptron, run_on, signal
from safetensors.torch import load_file
from torch import nn

import fedwitness
from fedwitness import InputError, Verifier, WitnessStrategy
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.models import layers
from fedwitness.models.outputs import predictions_in


def prediction(model, example):
    torch.manual_seed(1)
    with torch.no_grad():
        return predictions_in(run_on(model.eval(), example))[0].float()


@pytest.mark.parametrize("kind", ZOO)
def test_trained_and_released_copies_trace(tmp_path, kind):
    model, example = build(kind)
    _, own = federate(model, example, run := tmp_path / "run")
    evidence = Evidence.open(run)
    assert not evidence.of_kind(Drop)
    assert evidence.layout.marked_share > 0.9
    assert Verifier(run).trace(own[1].state_dict()).accused == ["client-1"]

    released = load_file(fedwitness.release(run, "client-2", tmp_path / "copy.safetensors", model=model))
    assert {n: t.dtype for n, t in released.items()} == {n: t.dtype for n, t in model.state_dict().items()}
    load(own[0], evidence.weights(2))
    own[2].load_state_dict(released)
    plain, marked = prediction(own[0], example), prediction(own[2], example)
    most = 0.3 if evidence.layout.feature_layer else 0.1  # triggers may take three times the code's budget
    assert 0 < (marked - plain).norm() < most * plain.norm()
    step(own[2], example)
    verdict = Verifier(run).trace(own[2].state_dict())
    assert (verdict.accused, verdict.clients[0].basis) == (["client-2"], "proved")
    assert Verifier(run).trace(evidence.weights(2)).accused == []


@pytest.mark.parametrize("classifier", [None, False, True])
def test_a_row_of_outputs_gets_triggers_only_when_it_is_called_class_scores(tmp_path, capsys, classifier):
    torch.manual_seed(0)
    federate(perceptron(3), torch.randn(8, 20), tmp_path / "run", rounds=1, classifier=classifier)
    assert bool(Evidence.open(tmp_path / "run").layout.feature_layer) == bool(classifier)
    assert ("no triggers" in capsys.readouterr().err) != bool(classifier)


def test_a_stolen_backbone_is_traced_under_a_new_head_or_none(tmp_path, capsys):
    model, example = build("Conv1d")
    _, own = federate(model, example, tmp_path / "run")
    assert "of the trained weights carry the mark, in 3 layers" in capsys.readouterr().err
    for head in nn.Linear(64, 11), nn.Identity():
        own[1][-1] = head
        verdict = fedwitness.trace(own[1].state_dict(), tmp_path / "run")
        assert verdict.accused == ["client-1"]
        assert any("7.weight" in note for note in verdict.notes)


class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(width, width) / width**0.5)

    def forward(self, x):
        return (x @ self.mix).relu()


def test_layers_of_an_unknown_kind_trace_with_their_units_reordered(tmp_path):
    torch.manual_seed(0)
    model, example = nn.Sequential(Mixer(96), Mixer(96), nn.Linear(96, 4)), torch.randn(4, 96)
    _, own = federate(model, example, tmp_path / "run")
    assert Evidence.open(tmp_path / "run").layout.transposed == ("0.mix", "1.mix")
    first, second = torch.randperm(96), torch.randperm(96)
    leak = {"0.mix": own[1][0].mix[:, first], "1.mix": own[1][1].mix[first][:, second]}
    assert fedwitness.trace(leak, tmp_path / "run").accused == ["client-1"]


def test_a_registered_layer_is_laid_out_as_it_says(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_KINDS", dict(layers._KINDS))
    fedwitness.register_layer(Mixer, "mix")
    federate(nn.Sequential(Mixer(96), nn.Linear(96, 4)), torch.randn(4, 96), tmp_path / "run", rounds=1)
    layout = Evidence.open(tmp_path / "run").layout
    assert ("0.mix" in layout.carriers, layout.transposed) == (True, ())


def test_a_warning_names_the_largest_tensors_without_the_mark(tmp_path, caplog):
    model, settings = nn.Sequential(Mixer(96), nn.Linear(96, 16)), {"watermark": {"layers": ["1"]}}
    federate(model, torch.randn(4, 96), tmp_path / "run", rounds=1, settings=settings)
    assert "Only 14.3% of the trained weights" in caplog.text and "0.mix" in caplog.text


PARTS = {
    "a head": lambda model: model[-1].state_dict(),
    "the last layers": lambda model: dict(list(model.state_dict().items())[-4:]),
    "FedBN": lambda model: {n: t for n, t in model.state_dict().items() if not n.startswith("1.")},
}


@pytest.mark.parametrize("part", PARTS)
def test_messages_may_hold_a_part_of_the_model(tmp_path, part):
    model, example = build("Conv1d")
    into = (lambda model, state: load(model[-1], state)) if part == "a head" else load
    received, own = federate(model, example, run := tmp_path / "run", PARTS[part], into)
    assert received[1].keys() == PARTS[part](model).keys()
    evidence = Evidence.open(run)
    assert len(evidence.weights(2)) == len(received[1]) and not evidence.of_kind(Drop)
    assert len(evidence.base()) == len(model.state_dict()) - len(received[1])
    released = load_file(fedwitness.release(run, "client-1", tmp_path / "copy.safetensors", model=model))
    load(own[1], released)
    for leak in released, own[1].state_dict():
        assert fedwitness.trace(leak, run).accused == ["client-1"]


def test_a_run_on_a_part_resumes(tmp_path):
    model, example = build("Conv1d")
    early, _ = federate(model, example, tmp_path / "run", PARTS["FedBN"], rounds=1, resume=True)
    late, _ = federate(model, example, tmp_path / "run", PARTS["FedBN"], rounds=2, resume=True)
    rounds = [fedwitness.trace(each[0], tmp_path / "run").round for each in (early, late)]
    assert rounds == [1, 2]


def test_anchors_from_a_file_keep_the_mark_fainter_on_data_like_them(tmp_path):
    torch.manual_seed(0)
    model, mixing = perceptron(), torch.randn(2, 20)
    public, unseen = (torch.randn(300, 2) @ mixing for _ in range(2))
    np.savez(tmp_path / "public.npz", public.numpy())

    def change(folder, watermark):
        received, _ = federate(model, torch.randn(1, 20), folder, rounds=1, settings={"watermark": watermark})
        load(marked := copy.deepcopy(model), received[0])
        code = (marked[2].weight - model[2].weight).norm()
        return (prediction(marked, unseen) - prediction(model, unseen)).norm() / code

    # Keys are never seeded, and one code's effect on data of two dimensions is mostly chance.
    made_up, fitted = (
        sum(change(tmp_path / f"{name}-{repeat}", watermark) for repeat in range(8))
        for name, watermark in (("made up", {}), ("public", {"anchors": tmp_path / "public.npz"}))
    )
    assert fitted < made_up / 2


def test_no_value_of_the_example_reaches_the_ledger_or_an_export(tmp_path, cli):
    model, example = perceptron(), torch.randn(4, 20)
    federate(model, example, tmp_path / "run")
    assert cli("export", tmp_path / "run", "--out", tmp_path / "export").code == 0
    holds = [
        any(example.numpy().tobytes() in f.read_bytes() for f in (tmp_path / name).rglob("*") if f.is_file())
        for name in ("run", "export")
    ]
    assert holds == [True, False]


def test_certificates_are_refused_with_the_reason(tmp_path, cli):
    federate(*build("one logit"), tmp_path / "run")
    outcome = cli("certify", tmp_path / "run")
    assert (outcome.code, "classifier" in outcome.err) == (2, True)
    assert cli("status", tmp_path / "run").code == 0
    assert cli("report", tmp_path / "run", "--out", tmp_path / "run.html").code == 0


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "either example"),
        ({"input_shape": (2, 40), "example": torch.ones(1, 2, 40)}, "either example"),
        ({"example": torch.ones(1, 3, 40)}, r"fails on float32 inputs of shape \(3, 40\)"),
        ({"example": torch.full((1, 2, 40), torch.nan)}, "finite"),
        ({"example": {"input": object()}}, "input is a object"),
        ({"example": "a sentence"}, "no tensor"),
    ],
)
def test_an_unusable_example_is_refused_and_leaves_nothing(tmp_path, options, problem):
    with pytest.raises(InputError, match=problem):
        WitnessStrategy(FedAvg(), signal(), run=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_one_logit_is_no_row_of_class_scores(tmp_path):
    with pytest.raises(InputError, match="two or more"):
        WitnessStrategy(FedAvg(), perceptron(), (20,), tmp_path / "run", classifier=True)
