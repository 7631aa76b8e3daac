"""Where no noise covers the codes: which copies are proved, and the allowance of the others."""

import math
from pathlib import Path

import pytest
import torch
from federations import federate
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings
from torch import nn

from fedwitness import Verifier, release, simulate
from fedwitness.defences.notices import NO_NOISE
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.server.engine import Engine
from fedwitness.server.issuer import Issuer
from fedwitness.server.training_round import TrainingRound
from fedwitness.theorem.threshold import threshold
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import LayerReading
from fedwitness.verification.verdict import WITHHELD
from fedwitness.watermark.keys import CopyId, Keys

NO_NOISE_SETTING = {"aggregation": {"noise": "off"}}


def network():
    torch.manual_seed(0)
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def federation(folder, **changes):
    small = {
        "rounds": 2,
        "data": {"size": 8, "train_limit": 240},
        "training": {"lr": 0.001},
    } | NO_NOISE_SETTING
    return federate(small_settings(**small | changes), folder, network())


def allowance(run, layer="3", round=1):
    """That of client-0's training copy, for a reading of one whole layer."""
    evidence = Evidence.open(run)
    weight = evidence.weights(0)[f"{layer}.weight"]
    reading = {layer: LayerReading(range(len(weight)), torch.ones(weight.numel()))}
    copies = evidence.copies.where(client="client-0", round=round, stage="train")
    return Exposure(evidence).score(copies[:1], reading, 0)[0].allowance


def test_a_copy_is_proved_only_if_its_holder_could_pass_nothing_on(tmp_path):
    settings = small_settings(
        rounds=1, clients={"count": 2, "evaluate": True}, data={"train_limit": 100}, **NO_NOISE_SETTING
    )
    run = simulate(settings, tmp_path / "run")
    for client in ("client-0", "leaver"):
        release(run, client, tmp_path / "copy.safetensors", new_client=True)

    def proved():
        evidence = Evidence.open(run)
        exposure = Exposure(evidence)
        return {(c.client, c.round, c.stage) for c in evidence.copies if exposure.is_unseen(c)}

    evaluated = [{(f"client-{at}", round, "evaluate") for at in range(2)} for round in (1, 2)]
    assert proved() == evaluated[0] | {("client-0", 1, "release"), ("leaver", 1, "release")}
    simulate(settings.model_copy(update={"rounds": 2}), run, resume=True)
    assert proved() == evaluated[1] | {("leaver", 1, "release")}


def test_the_allowance_grows_with_all_that_helps_others_read_an_update(tmp_path):
    usual = allowance(federation(tmp_path / "usual").run)
    assert allowance(federation(tmp_path / "larger", training={"lr": 0.003}).run) > usual
    assert allowance(federation(tmp_path / "longer", rounds=5).run) > usual
    assert allowance(federation(tmp_path / "crowd", clients={"count": 12}).run) < usual
    assert usual > math.sqrt(2 * (128 + 128))


def test_a_round_whose_end_the_evidence_lacks_gets_the_ceiling_and_the_head_no_credit(tmp_path):
    run = federation(tmp_path / "run").run
    with Recorder(run) as recorder:
        Issuer(recorder, network()).issue("client-0", 3, "train")
    assert allowance(run, "3", round=3) == pytest.approx(math.sqrt(128 * 128 / 4 + 10 * 256))
    assert allowance(run, "5", round=3) == pytest.approx(math.sqrt(128 * 10))


@given(known=st.integers(1, 400), secret=st.binary(min_size=32, max_size=32))
def test_knowing_m_values_of_a_code_buys_about_the_root_of_m(known, secret):
    code = Keys(secret).code(CopyId("victim", 1, "train"), "layer").gaussian(known)
    assert abs(float(code @ code / code.norm()) - math.sqrt(known)) < threshold(50, 1e-6)


def test_a_copy_whose_own_mark_the_server_took_out_has_no_ceiling(tmp_path, monkeypatch):
    """Format 2 did that, and so wrote the code into the update: a hostile client could read it there."""
    long = {"training": {"lr": 0.003, "optimizer": "adam", "epochs": 4}, "clients": {"count": 2}}
    ceiling = math.sqrt(128 * 128 / 4 + 10 * 256)
    assert allowance(federation(tmp_path / "kept", **long).run) == pytest.approx(ceiling)
    completed = TrainingRound._completed
    monkeypatch.setattr(
        TrainingRound, "_completed", lambda *given: completed(*given).model_copy(update={"own_mark": -0.1})
    )
    assert allowance(federation(tmp_path / "taken", **long).run) == pytest.approx(128)


def test_an_old_app_may_have_passed_on_all_of_a_head_that_was_evaluated(tmp_path):
    run = Evidence.open(Path(__file__).parents[1] / "flower/format-1/run")
    copy, head = run.copies.where(stage="evaluate")[-1], run.marked_layout.head
    forged = run.weights(copy.model)
    code = run.keys.code(id_of(copy), head).gaussian(*forged[f"{head}.weight"].shape)
    forged[f"{head}.weight"] += run.amplitudes[copy.model][head] * code
    verdict = Verifier(run.folder).trace(forged)
    assert (verdict.accused, WITHHELD in verdict.notes) == ([], True)


def test_a_run_without_noise_says_so_first_and_its_verdicts_are_measured(tmp_path, caplog):
    held = federation(tmp_path / "run")
    Engine(Issuer(recorder := Recorder(held.run), network())).begin_training(3)
    recorder.close()
    assert NO_NOISE in caplog.text
    verifier = Verifier(held.run)
    trained, sent = (verifier.trace(each["client-1", 2]) for each in (held.trained, held.sent))
    assert trained.accused == sent.accused == ["client-1"]
    assert (trained.clients[0].basis, trained.clients[0].allowance > 0) == ("measured", True)
    assert sent.clients[0].allowance == 0  # bit for bit
