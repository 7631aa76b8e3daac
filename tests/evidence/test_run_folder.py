"""What a run folder and its export hold, and who may read them."""

import json
import multiprocessing
import os
import shutil
import signal
import stat

import numpy as np
import pytest
from runs import small_settings

from fedwitness.errors import EvidenceError, InputError
from fedwitness.evidence import paths
from fedwitness.evidence.checking import check_everything
from fedwitness.evidence.groups import group_folder
from fedwitness.evidence.outputs import write_folder
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.models import build_model
from fedwitness.server.issuer import Issuer
from fedwitness.server.starting import start_run
from fedwitness.tensors import digest

SHAPE = (1, 12, 12)
NETWORK = """
from torch import nn
from widths import HIDDEN

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))
"""


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def is_private(folder):
    paths = [folder, *(path for path in folder.rglob("*") if path.name not in (".lock", "metrics.jsonl"))]
    return all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in paths)


@pytest.fixture
def own_run(tmp_path):
    """A run of the user's own model with the user's anchors, whose originals are gone."""
    source, folder = tmp_path / "source", tmp_path / "own"
    source.mkdir()
    (source / "kept_network.py").write_text(NETWORK)
    (source / "widths.py").write_text("HIDDEN = 32")
    (source / "passwords.py").write_text("")
    np.savez(source / "anchors.npz", x=np.random.default_rng(0).integers(0, 256, (8, 12, 12), np.uint8))
    settings = small_settings(
        model={"factory": "kept_network:make", "folder": source},
        watermark={"anchors": source / "anchors.npz"},
    )
    umask = os.umask(0)
    try:
        folder.mkdir()
        start_run(folder, settings, build_model(settings.model, SHAPE, 10), SHAPE, 10).close()
    finally:
        os.umask(umask)
    shutil.rmtree(source)
    return folder


def test_only_the_owner_can_read_a_run(own_run):
    assert is_private(own_run)


def test_evidence_does_not_grow_with_clients_times_model_size(run):
    def size():
        return sum(path.stat().st_size for path in files_in(run).values())

    before = size()
    with Recorder(run) as recorder:
        issuer = Issuer(recorder, recorder.architecture.build(), "cpu")
        for number in range(20):
            issuer.issue(f"new-{number}", 4, "train")
    assert size() - before < 20 * 1500 < (run / "global.safetensors").stat().st_size


def test_a_run_has_one_writer(run):
    with Recorder(run), pytest.raises(InputError, match="Another fedwitness process"):
        Recorder(run)


def test_a_writer_notices_a_change_to_a_model_that_it_has_checked(run):
    with Recorder(run) as recorder:
        number = recorder.latest.model
        assert digest(recorder.weights(number)) == recorder.latest.digest
        path = run / paths.model_file(number)
        before = path.stat()
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"evil")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(EvidenceError, match="is not the model that the ledger records"):
            recorder.weights(number)


def test_resuming_rebuilds_what_follows_the_ledger(run, shared_run):
    shutil.copy(run / "models/000002.safetensors", run / "global.safetensors")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    Recorder(run).close()
    assert (run / "global.safetensors").read_bytes() == (shared_run / "global.safetensors").read_bytes()
    assert [json.loads(line)["round"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
    ]


def test_only_the_recorded_model_code_runs(own_run):
    (own_run / "model/widths").mkdir()
    (own_run / "model/widths/__init__.py").write_text("HIDDEN = 5")  # a package would win over the module
    assert Evidence.open(own_run).architecture.build()[1].out_features == 32
    (own_run / "model/widths.py").write_text("HIDDEN = 5")
    with pytest.raises(EvidenceError, match=r"widths\.py"):
        Evidence.open(own_run).architecture.build()


def test_an_export_holds_what_tracing_needs_and_no_more(own_run, cli, tmp_path):
    (own_run / "notes.txt").write_text("private")
    outcome = cli("export", own_run, "--out", tmp_path / "for/auditor")
    assert outcome.code == 0 and "forge" in outcome.err
    assert is_private(tmp_path / "for/auditor")
    assert set(files_in(tmp_path / "for")) == {
        f"auditor/{name}"
        for name in (
            *("README.txt", "ledger.jsonl", "ledger.head", "models/000000.safetensors"),
            *("model/kept_network.py", "model/widths.py", "secrets/mark.key", "secrets/triggers.safetensors"),
        )
    }
    key = own_run / "public-key.pem"
    assert cli("ledger", "verify", tmp_path / "for/auditor", "--public-key", key).code == 0


def test_an_export_needs_the_auditors_own_key_and_cannot_be_extended(run, own_run, cli, tmp_path):
    out = tmp_path / "export"
    cli("export", run, "--out", out)
    unkeyed = cli("ledger", "verify", out)
    assert unkeyed.code == 2 and "--public-key" in unkeyed.err
    assert cli("ledger", "verify", out, "--public-key", own_run / "public-key.pem").code == 4
    assert cli("release", out, "--client", "client-0", "--out", tmp_path / "copy.safetensors").code == 2


def test_a_refused_export_leaves_nothing(run, cli, tmp_path):
    assert cli("export", run, "--out", tmp_path).code == 2
    assert cli("export", run, "--out", run / "export").code == 2
    shutil.copy(run / "models/000000.safetensors", run / "models/000003.safetensors")
    assert cli("export", run, "--out", tmp_path / "export").code == 4
    assert list(tmp_path.iterdir()) == [run]


def test_a_lost_model_is_left_out_only_on_request(run, cli, tmp_path):
    (run / "models/000003.safetensors").unlink()  # the latest, which has a spare
    assert cli("export", run, "--out", tmp_path / "whole").code == 0
    assert cli("ledger", "verify", tmp_path / "whole", "--public-key", run / "public-key.pem").code == 0
    (run / "models/000001.safetensors").unlink()
    assert cli("export", run, "--out", tmp_path / "part").code == 4
    assert cli("export", run, "--out", tmp_path / "part", "--incomplete").code == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_export_leaves_no_key(run, cli, tmp_path, number):
    def files():
        yield "secrets/mark.key", b"key"
        signal.raise_signal(number)

    (over := tmp_path / "hand-over").mkdir()
    child = multiprocessing.get_context("fork").Process(target=write_folder, args=(over / "first", files()))
    child.start()
    child.join()
    assert bool(list(over.rglob("mark.key"))) == (number == signal.SIGKILL)
    assert cli("export", run, "--out", over / "second").code == 0
    assert [path.name for path in over.iterdir()] == ["second"]


def test_a_folder_that_is_still_being_written_is_not_taken_for_abandoned(tmp_path):
    def files():
        yield "a", b""
        write_folder(tmp_path / "other", [])
        yield "b", b""

    write_folder(tmp_path / "out", files())
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a", "b"}


def test_groups_are_verified_and_exported_together(run, own_run, cli, tmp_path):
    parent, out, keys = tmp_path / "parent", tmp_path / "export", tmp_path / "keys.pem"
    groups = [shutil.copytree(each, group_folder(parent, n, 2)) for n, each in enumerate([run, own_run])]
    keys.write_bytes(b"".join((group / "public-key.pem").read_bytes() for group in groups))
    assert cli("export", parent, "--out", out).code == 0
    verified = json.loads(cli("ledger", "verify", out, "--public-key", keys, "--json").out)
    assert [ledger["rounds"] for ledger in verified["ledgers"]] == [3, 0]
    half = cli("ledger", "verify", out, "--public-key", run / "public-key.pem")
    assert half.code == 4 and groups[1].name in half.err


def test_a_crash_while_setting_up_is_no_tampering_and_blocks_nothing(run, cli):
    (run / ".unfinished").touch()
    (run / "ledger.jsonl").write_bytes(b"")
    assert cli("ledger", "verify", run).code == 2
    settings = small_settings(model={"name": "softmax"})
    start_run(run, settings, build_model(settings.model, SHAPE, 10), SHAPE, 10).close()
    assert cli("ledger", "verify", run).code == 0


def test_a_run_can_be_checked_while_it_goes_on(run):
    opened = Evidence.open(run)
    with Recorder(run) as recorder:
        for number in (4, 5, 6):
            state = {name: tensor + number for name, tensor in recorder.weights(3).items()}
            recorder.commit(state, round=number, rule="fedavg", accuracy=0.5)
        assert check_everything(opened).rounds == 3
        assert check_everything(Evidence.open(run)).rounds == 6
