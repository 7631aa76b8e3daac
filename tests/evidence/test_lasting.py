"""Pruned runs, and runs whose files are lost, damaged or too large."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from federations import federate
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings
from torch import nn

from fedwitness import EvidenceError, Verifier, check_verdict, release, simulate
from fedwitness.evidence import export, paths
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Strength
from fedwitness.evidence.evaluations import Evaluation, evaluations_of, record_evaluation
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.outputs import write_folder
from fedwitness.evidence.patches import Patchwork
from fedwitness.evidence.pruning import prune_run
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder, serialised
from fedwitness.verification.verdict import WITHHELD
from fedwitness.verification.whitebox.nearness import rank_models
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import PatchRecipe

ROUNDS, PRUNED = 8, [1, 2, 3, 5, 6]
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 192), nn.ReLU(), nn.Linear(192, 10)
    )


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    changes = {"data": {"size": 8, "train_limit": 64}, "clients": {"count": 2}, "training": {"lr": 0.003}}
    folder = tmp_path_factory.mktemp("lasting")
    held = federate(small_settings(rounds=ROUNDS, **changes), folder / "run", network())
    held.pruned = shutil.copytree(held.run, folder / "pruned")
    assert prune_run(held.pruned, 0.2).models == PRUNED
    return held


@pytest.fixture
def whole(held, tmp_path):
    return shutil.copytree(held.run, tmp_path / "whole")


@pytest.fixture
def pruned(held, tmp_path):
    return shutil.copytree(held.pruned, tmp_path / "pruned")


def test_the_command_frees_disk_records_it_and_can_be_repeated(whole, cli, tmp_path):
    def size():
        return sum(path.stat().st_size for path in (whole / "models").iterdir())

    before = size()
    assert json.loads(cli("prune", whole, "--dry-run", "--json").out)["runs"][0]["models"] == PRUNED
    assert size() == before
    (done,) = json.loads(cli("prune", whole, "--json").out)["runs"]
    assert done["bytes_freed"] == before - size() > 0.9 * len(PRUNED) * before / (ROUNDS + 1)
    assert sorted(Evidence.open(whole).prunings) == PRUNED
    assert "Pruned 0 models" in cli("prune", whole).out
    assert cli("export", whole, "--out", tmp_path / "export").code == 0
    verified = cli(
        "ledger", "verify", tmp_path / "export", "--public-key", whole / "public-key.pem", "--json"
    )
    assert json.loads(verified.out)["ledgers"][0]["pruned"] == len(PRUNED)
    assert cli("prune", whole, "--keep", "0").code == 2


def test_an_export_of_a_run_that_is_pruned_meanwhile_verifies(whole, tmp_path):
    opened = Evidence.open(whole)
    with Recorder(whole) as recorder:
        recorder.commit(recorder.weights(ROUNDS), round=ROUNDS, rule="external")
    prune_run(whole, 0.2)
    write_folder(tmp_path / "export", export._files(opened, incomplete=False))
    checked = check_everything(Evidence.open(tmp_path / "export", whole / "public-key.pem"))
    assert (checked.models, checked.pruned) == (ROUNDS + 2, len(PRUNED) + 1)


def test_every_rounds_copy_of_a_pruned_run_traces(held):
    verifier = Verifier(held.pruned)
    for round in range(1, ROUNDS + 1):
        verdict = verifier.trace(held.trained["client-1", round])
        assert (verdict.accused, verdict.round) == (["client-1"], round)


def test_a_pruned_rounds_copy_is_bundled_against_its_first_commitment(held, tmp_path):
    verifier, leak = Verifier(held.pruned), tmp_path / "leak.safetensors"
    leak.write_bytes(serialised(held.trained["client-0", 3]))
    verifier.bundle(verdict := verifier.trace(leak), leak, tmp_path / "b")
    assert any("pruned" in note for note in verdict.notes)
    assert check_verdict(tmp_path / "b", leak, held.pruned / "public-key.pem")[0].accused == "client-0"


def test_an_echo_in_a_pruned_model_still_accuses_nobody(whole):
    with Recorder(whole) as run:
        model = run.latest.model
        run.record(Strength(model=model, amplitudes=run.amplitudes[model - 1]))
        victim = run.record(
            run.copies[-1].model_copy(update={"round": 9, "model": model, "origin": run.origin()})
        )
        state = run.weights(model)
        state["3.weight"] = state["3.weight"] + 1e-3 * run.keys.code(id_of(victim), "3").gaussian(192, 256)
        for round in (9, 10, 11):
            run.commit(state, round=round, rule="fedavg")
    assert {model, model + 1} <= set(prune_run(whole, 0.2).models)
    verdict = Verifier(whole).trace(state)
    assert (verdict.accused, WITHHELD in verdict.notes) == ([], True)


def test_what_is_kept_is_checked_and_a_backup_can_be_put_back(held, pruned, cli):
    shutil.copy(pruned / paths.kept_file(2), pruned / paths.kept_file(3))
    (pruned / paths.kept_file(5)).unlink()
    problems = json.loads(cli("ledger", "verify", pruned, "--json").out)["problems"]
    assert ["000003.kept" in problems[0], "000005.kept" in problems[1]] == [True, True]
    for number in (3, 5):
        shutil.copy(held.run / paths.model_file(number), pruned / "models")
    assert cli("ledger", "verify", pruned).code == 0
    assert prune_run(pruned, 0.2).models == [3, 5]


def test_a_run_prunes_as_it_goes_resumes_and_releases(tmp_path, cli):
    settings = small_settings(
        rounds=3, clients={"count": 2}, data={"train_limit": 32}, evidence={"prune": True}
    )
    run = simulate(settings, tmp_path / "run")
    leak = release(run, "client-0", tmp_path / "leak.safetensors")
    simulate(settings.model_copy(update={"rounds": 5}), run, resume=True)
    assert sorted(Evidence.open(run).prunings) == [1, 2]  # the released model 3 stays
    assert (cli("ledger", "verify", run).code, Verifier(run).trace(leak).accused) == (0, ["client-0"])


def test_a_run_of_format_1_is_pruned(tmp_path, cli):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    with Recorder(run) as recorder:
        for round in range(2, 5):
            recorder.commit(recorder.weights(1), round=round, rule="fedavg")
    assert prune_run(run, 0.05).models == [2]
    assert cli("ledger", "verify", run).code == 0
    assert Verifier(run).trace(FORMAT_1 / "leak.safetensors").accused == ["hôpital"]


@given(st.lists(st.integers(1, 300), min_size=2, max_size=2), st.sampled_from([(), (3, 3)]))
def test_patches_are_nested_and_halve(sides, kernel):
    layout = Layout(("w",), ("w",), "w", None, 0, 0)
    patchwork = Patchwork(
        Keys(bytes(32)), layout, {"w.weight": torch.zeros(()).expand(*sides, *kernel)}, PatchRecipe()
    )
    nested = patchwork.regions["w"]
    assert nested[0].rows.stop <= sides[0] and nested[0].columns == range(sides[1])
    for level in range(1, len(nested)):
        assert nested[level] & nested[level - 1] == nested[level]
        assert 256 <= patchwork.size("w", level) <= patchwork.size("w", level - 1) * 2 / 3


@given(st.integers(1, 600), st.data())
def test_the_nearest_model_is_found_from_a_few(count, data):
    peak, read = data.draw(st.integers(0, count - 1)), set()
    lost = data.draw(st.sets(st.integers(0, count - 1), max_size=3)) - {peak}
    ranked, _ = rank_models(range(count), lambda n: read.add(n) or (None if n in lost else -abs(n - peak)))
    assert ranked[0] == peak and set(range(count)) - lost <= set(ranked)
    assert len(read) <= 30 * (1 + len(lost & read))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"spoilt")])
def test_a_lost_model_costs_only_the_verdicts_that_need_it(held, whole, damage):
    damage(whole / paths.model_file(2))
    verifier = Verifier(whole)
    verdict = verifier.trace(held.trained["client-0", 6])
    assert verdict.accused == ["client-0"] and "000002.safetensors" in " ".join(verdict.notes)
    assert verifier.trace(held.trained["client-0", 2]).accused == ["client-0"]  # it needs no later model
    with pytest.raises(EvidenceError, match=r"000002\.safetensors"):
        verifier.trace(held.trained["client-0", 3])


def test_the_first_and_the_latest_model_can_be_lost(held, whole):
    for number in (0, ROUNDS):
        (whole / paths.model_file(number)).unlink()
    verdict = Verifier(whole).trace(held.trained["client-0", ROUNDS])
    assert verdict.accused == ["client-0"] and "global.safetensors stood in" in " ".join(verdict.notes)


def test_a_trace_does_not_read_every_model(held, whole):
    (whole / paths.model_file(1)).write_bytes(b"spoilt")
    verifier = Verifier(whole)
    assert "000001" not in " ".join(verifier.trace(held.sent["client-0", 7]).notes)
    assert "000001" in " ".join(verifier.trace(held.sent["client-0", 7], all_rounds=True).notes)


@pytest.mark.parametrize(
    "name",
    [
        paths.MARK_KEY,
        paths.SIGNING_KEY,
        paths.TRIGGER_MATERIAL,
        paths.model_file(1),
        "model/stored_network.py",
    ],
)
def test_an_oversized_file_is_refused_unread(tmp_path, cli, name):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    os.truncate(run / name, 1 << 40)
    outcome = cli("ledger", "verify", run)
    assert (outcome.code, name in outcome.err) == (4, True)


def test_model_code_may_change_its_line_ends_and_nothing_else(tmp_path, cli):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    source = run / "model/stored_network.py"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("ledger", "verify", run).code == 0
    source.write_bytes(source.read_bytes().replace(b"ReLU", b"Tanh"))
    assert cli("ledger", "verify", run).code == 4


def test_a_damaged_evaluation_is_named_wherever_the_others_are_shown(run, cli, tmp_path):
    (run / paths.EVALUATIONS).write_bytes(b'\n{"round": 1, "cli')
    evidence, damage = Evidence.open(run), "Line 2 of evaluations.jsonl is damaged"
    record_evaluation(evidence, Evaluation(round=2, clients={"client-0": {"loss": 1, "examples": 5}}))
    assert list(evaluations_of(evidence)[0]) == [2]
    assert damage in json.loads(cli("status", run, "--json").out)["warnings"][-1]
    cli("report", run, "--out", page := tmp_path / "page.html")
    assert damage in page.read_text()


@pytest.mark.parametrize("is_a_model", [True, False])
def test_a_line_break_in_a_file_name_prints_no_verdict(tmp_path, cli, is_a_model):
    suspect = tmp_path / "leak.safetensors\nTRACED: the copy given to client-2."
    suspect.write_bytes((FORMAT_1 / "leak.safetensors").read_bytes() if is_a_model else b"none")
    outcome = cli("trace", suspect, "--run", FORMAT_1 / "run")
    (line,) = [line for line in (outcome.out + outcome.err).splitlines() if "given to client-2" in line]
    assert "leak.safetensors\\nTRACED" in line
