"""Evidence outlives the version that wrote it. If these fail, mend the code, never the fixture."""

import json
import math
import shutil
from pathlib import Path

import pytest

from fedwitness import check_verdict, simulate
from fedwitness.evidence.entries import FORMAT
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.theorem.accounts import Accounts

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored")


def traced(cli, suspect, run):
    return json.loads(cli("trace", suspect, "--run", run, "--json").out)


def test_a_stored_run_verifies_and_its_leak_traces(stored, cli):
    (ledger,) = json.loads(cli("ledger", "verify", stored / "run", "--json").out)["ledgers"]
    assert (ledger["rounds"], ledger["copies"], ledger["receipts"]) == (1, 4, 1)
    verdict = traced(cli, stored / "leak.safetensors", stored / "run")
    assert (verdict["accused"], verdict["round"]) == (["hôpital"], 1)
    assert verdict["clients"][0]["wsr"] > 0.9  # so its triggers and its decoder are as they were
    assert cli("report", stored / "run", "--out", stored / "page.html").code == 0


@pytest.mark.parametrize("format", range(2, FORMAT + 1))
def test_a_stored_bundle_holds_with_its_timestamp_and_receipt(format):
    stored = FIXTURES / f"format-{format}"
    files = stored / "bundle", stored / "leak.safetensors", stored / "run/public-key.pem"
    (checked,) = check_verdict(*files, timestamp_ca=stored / "timestamp-root.pem")
    assert checked.accused == "hôpital"
    assert ["was checked" in checked.bindings[0], "Receipts of hôpital" in checked.bindings[1]] == [
        True,
        True,
    ]


def test_a_stored_run_resumes(stored, cli):
    run = stored / "run"
    settings = Evidence.open(run).settings.model_dump(mode="json")  # today's defaults may differ
    settings["aggregation"]["liars"] = None  # as a configuration that leaves it out
    settings["model"]["folder"], settings["data"]["path"] = "run/model", "data.npz"
    simulate(parse_settings(settings | {"rounds": 2}, stored), run, resume=True)
    assert cli("release", run, "--client", "client-1", "--out", stored / "new.safetensors").code == 0
    assert json.loads(cli("ledger", "verify", run, "--json").out)["ledgers"][0]["rounds"] == 2
    assert traced(cli, stored / "new.safetensors", run)["accused"] == ["client-1"]
    assert traced(cli, stored / "leak.safetensors", run)["accused"] == ["hôpital"]
    evidence = Evidence.open(run)
    assert evidence.latest.covered and evidence.latest.noise > 0
    accounts, rounds = Accounts(evidence), (evidence.copies.where(round=n, stage="train")[0] for n in (1, 2))
    assert [accounts.whole(copy).mu < math.inf for copy in rounds] == [evidence.start.format > 2, True]


def test_a_resumed_format_1_run_keeps_its_bounds_and_weights(tmp_path):
    with Recorder(shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run")) as run:
        issuer, bounds = (
            Issuer(run, run.architecture.build(), "cpu"),
            json.loads(run.entries.line(0))["bounds"],
        )
        round = TrainingRound(issuer, 2, rule_for(issuer))
        for number, claim in enumerate([9800, 100, 100]):
            round.accept(f"client-{number}", round.copy_for(f"client-{number}"), claim)
        round.finish(lambda _: None)
        last = run.latest
    assert [part.weight for part in last.contributions] == pytest.approx([0.98, 0.01, 0.01])
    assert [run.update_clip(each) for each in run.checkpoints[1:]] == [bounds["update_clip"]] * 2
    assert last.model_clip == bounds["model_clip"] + 2 * bounds["model_clip_slope"]
    assert last.noise == bounds["noise"]
