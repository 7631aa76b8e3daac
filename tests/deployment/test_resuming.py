"""`simulate --resume` after the same faults that a server survives."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit
from runs import SMALL

from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.entries import Spend
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.verification.trace import Verifier

CONFIG = SMALL | {
    "data": SMALL["data"] | {"train_limit": 200, "test_limit": 20},
    "model": {"name": "softmax"},
    "clients": {"count": 3, "per_round": 2},
    "training": {"steps": 3},
    "aggregation": {"noise": "off", "model_clip": 2.0, "model_clip_slope": 0.1},
}


def configured(folder, **changes):
    (folder / "config.toml").write_text(tomlkit.dumps(CONFIG | changes))
    return folder / "config.toml"


def whole(folder):
    run = Evidence.open(folder)
    check_everything(run)
    metrics = [json.loads(line)["round"] for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    assert [each.round for each in run.checkpoints[1:]] == metrics == list(range(1, len(metrics) + 1))
    return run


def test_sigkill_at_one_write_after_another_gives_the_unbroken_runs_models(cli, tmp_path):
    run, copies = tmp_path / "run", tmp_path / "copies"
    assert cli("simulate", configured(tmp_path, rounds=1), "--out", run).code == 0
    shutil.copytree(run, tmp_path / "unbroken")  # so that both have the same keys
    copies.mkdir()
    script = Path(__file__).with_name("killed_simulation.py")
    ended = subprocess.run(
        [sys.executable, script, configured(tmp_path, rounds=4), run, copies],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) >= 5
    broken, unbroken = whole(run), whole(tmp_path / "unbroken")
    assert broken.latest.round == 4
    assert [each.digest for each in broken.checkpoints] == [each.digest for each in unbroken.checkpoints]
    verifier, recorded = Verifier(run), {f"{copy.client}.{copy.digest}" for copy in broken.copies}
    assert len(list(copies.iterdir())) >= 6
    for copy in copies.iterdir():
        assert copy.stem in recorded
        assert verifier.trace(copy).accused == [copy.name.partition(".")[0]]


def test_a_disk_that_fills_stops_with_its_cause_and_no_privacy_spent_is_forgotten(cli, tmp_path, monkeypatch):
    config = configured(
        tmp_path, rounds=2, aggregation={}, clients={"count": 2}, privacy={"noise_multiplier": 1.0}
    )
    run, sync, room = tmp_path / "run", os.fsync, []

    def sync_if_room(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_if_room)
    for writes in range(100):
        room[:] = [None] * writes
        if (outcome := cli("simulate", config, "--out", run, "--resume")).code == 0:
            break
        assert (outcome.code, "No space left" in outcome.err) == (2, True)
    evidence = whole(run)
    spends = evidence.of_kind(Spend)
    assert evidence.latest.round == 2 <= len(spends)
    assert [each.epsilon for each in spends] == sorted({each.epsilon for each in spends})
    assert evidence.latest.facts["epsilon"] == spends[-1].epsilon


@pytest.mark.parametrize("torn", ["ledger.jsonl", "metrics.jsonl"])
def test_a_torn_last_line_is_dropped(cli, tmp_path, torn):
    run = tmp_path / "run"
    cli("simulate", configured(tmp_path, rounds=1), "--out", run)
    content = (run / torn).read_bytes()
    (run / torn).write_bytes(content + content.splitlines()[-1][:40])
    assert cli("simulate", configured(tmp_path, rounds=2), "--out", run, "--resume").code == 0
    assert whole(run).latest.round == 2


def test_a_second_writer_is_turned_away(cli, tmp_path):
    run = tmp_path / "run"
    cli("simulate", configured(tmp_path, rounds=1), "--out", run)
    with Recorder(run):
        outcome = cli("simulate", configured(tmp_path, rounds=2), "--out", run, "--resume")
    assert (outcome.code, "Another fedwitness process" in outcome.err) == (2, True)
    assert whole(run).latest.round == 1
