"""Each route frames an honest client where there is no defence, and fails against the verifier."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from federations import federate
from runs import small_settings

from fedwitness import Verifier
from fedwitness.data import load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import serialised
from fedwitness.research.attacks.framing.staging import PLOTS, stage
from fedwitness.research.attacks.framing.trial import attempts
from fedwitness.verification.verdict import WITHHELD
from fedwitness.watermark.keys import CopyId
from fedwitness_benchmarks.framing_models import OTHERS, perceptron, residual

UNBOUNDED = {"update_clip": "off", "model_clip": "off"}
ADAM = {"optimizer": "adam", "lr": 0.001}


def staged_by(plot, folder, make=perceptron, clients=3, noise="off", **training):
    settings = small_settings(
        clients={"count": clients},
        data={"train_limit": 768 * clients},
        training={"lr": 0.01, "batch_size": 32} | training,
        aggregation=UNBOUNDED | {"noise": noise},
    )
    data = load_dataset(settings.data)
    torch.manual_seed(0)
    model = make(data.input_shape, data.classes)
    return stage(PLOTS[plot], settings, data, model, folder / "run"), model


@pytest.mark.parametrize(
    ("plot", "route", "training"),
    [
        ("middle", "backpropagation", {}),
        ("decoys", "backpropagation", {}),
        ("middle", "backpropagation", {"lr": 1e-3}),
        ("head", "differentiation", {"lr": 0.02}),
        ("silent", "decay", {"weight_decay": 0.05}),
        ("silent", "decay", ADAM | {"weight_decay": 0.001}),
    ],
)
def test_a_route_that_frames_without_the_allowance_fails_with_it(tmp_path, plot, route, training):
    staged, model = staged_by(plot, tmp_path, **training)
    tried = list(attempts(staged, model, [route]))
    assert [attempt for attempt, _ in tried if attempt.framed] == []
    best, suspect = max((each for each in tried if each[0].form == "file"), key=lambda e: e[0].unguarded)
    assert best.unguarded > best.threshold
    verdict = Verifier(staged.run, model=model).trace(suspect)
    assert (verdict.accused, WITHHELD in verdict.notes) == ([], True)


def test_an_update_that_is_its_code_lets_a_forger_score_mu_and_no_more(tmp_path):
    staged, model = staged_by("code-as-update", tmp_path, noise=0.005)
    tried = [attempt for attempt, _ in attempts(staged, model, ["drift"])]
    best = max(tried, key=lambda attempt: attempt.unguarded)
    assert best.mu > 3 * best.threshold and 0.9 * best.mu < best.unguarded < best.mu + 4
    assert not any(attempt.framed for attempt in tried)


@pytest.mark.parametrize("plot", ["all-seeing", "kept-head", "kept-model", "kept-momentum"])
def test_no_unmarked_model_frames_a_client_under_noise_even_a_stateful_one(tmp_path, plot):
    staged, model = staged_by(plot, tmp_path, noise="auto", steps=8, weight_decay=0.05)
    tried = [attempt for attempt, _ in attempts(staged, model, ["drift", "decay"])]
    assert len(tried) == 16 and not any(attempt.framed for attempt in tried)


@pytest.mark.parametrize("kind", OTHERS)
def test_other_kinds_of_layer_give_their_codes_away_too_and_frame_nobody(tmp_path, kind):
    staged, model = staged_by("idle", tmp_path, OTHERS[kind], clients=2, lr=0.05, steps=4)
    tried = [attempt for attempt, _ in attempts(staged, model, ["decay", "backpropagation"])]
    assert {attempt.form for attempt in tried} == {"file", "guess"}
    assert not any(attempt.framed for attempt in tried)


def test_an_endpoint_cannot_frame_either(tmp_path):
    staged, model = staged_by("head", tmp_path, **ADAM)
    *_, (served, _) = attempts(staged, model, ["backpropagation"], endpoint=True)
    assert (served.form, served.framed) == ("endpoint", [])
    assert served.unguarded > served.threshold


def test_batch_norm_statistics_tell_of_a_code_but_too_little(tmp_path):
    staged, model = staged_by("head", tmp_path, residual, clients=2)
    tried = [attempt for attempt, _ in attempts(staged, model, ["statistics"])]
    assert len(tried) == 8
    assert not any(attempt.framed for attempt in tried)


def test_a_whole_head_code_accuses_nobody_in_a_run_of_format_1(tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "fixtures/format-1/run", tmp_path / "run")
    evidence = Evidence.open(run)
    forged, head = evidence.weights(0), evidence.scheme.layout.head
    code = evidence.keys.code(CopyId("client-1", 1, "train"), head).gaussian(*forged[f"{head}.weight"].shape)
    forged[f"{head}.weight"] += evidence.amplitudes[0][head] * code
    verdict = Verifier(run).trace(forged)
    assert (verdict.accused, WITHHELD in verdict.notes) == ([], True)


def test_the_command_forges_from_copies(cli, tmp_path):
    held = federate(small_settings(data={"train_limit": 400}), tmp_path / "run")
    copies = [tmp_path / f"{round}.safetensors" for round in (1, 2, 3)]
    for round, path in enumerate(copies, start=1):
        path.write_bytes(serialised(held.sent["client-0", round]))
    out = tmp_path / "forged.safetensors"
    assert cli("attack", "frame", *copies, "--run", held.run, "--out", out).code == 0
    assert Verifier(held.run).trace(out).accused == ["client-0"]
    assert "two or more" in cli("attack", "frame", copies[0], "--run", held.run, "--out", out).err


def test_the_command_stages_a_plot_on_a_configuration(cli, tmp_path):
    config, out = tmp_path / "c.toml", tmp_path / "plots"
    config.write_text(
        'clients.count = 3\n[data]\nname = "fashion-mnist-sample"\nsize = 8\ntrain_limit = 300\n'
    )
    options = ["--config", config, "--plot", "one-steers", "--route", "decay", "--out", out]
    (row,) = json.loads(cli("attack", "frame", *options, "--json").out)["plots"]
    assert (row["plot"], row["attempts"], row["framed"]) == ("one-steers", 4, [])
    assert cli("trace", out / "one-steers/forged.safetensors", "--run", out / "one-steers/run").code == 3
    for arguments, problem in [
        (["frame", *options], "not an empty folder"),
        (["frame", "--config", config, "--plot", "coup"], "Choose from: one-honest"),
        (["frame", "--run", out], "from --config"),
        (["prune", "--config", config], "Give the copy"),
        (["prune", config, "--plot", "head"], "for the attack frame"),
    ]:
        outcome = cli("attack", *arguments)
        assert (outcome.code, problem in outcome.err) == (2, True)
