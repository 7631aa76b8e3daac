"""The commands that only read a run: `ledger list`, `status --watch`, and their freedom from torch."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import small_settings

from fedwitness import simulate
from fedwitness.cli.commands import status as status_command
from fedwitness.evidence.recording import Recorder, write_tensors
from fedwitness.evidence.stored_files import mapped_arrays
from fedwitness.tensors import digest

STORED = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*/run"))
READING = """
import sys
from fedwitness.cli import build_command

for run in sys.argv[1:]:
    for words in ["status"], ["ledger", "verify"], ["ledger", "list"]:
        build_command(words[0])([*words, run], standalone_mode=False)
sys.exit(" ".join({"torch", "flwr", "scipy", "pandas", "matplotlib", "httpx"} & sys.modules.keys()) or 0)
"""


def test_reading_a_run_of_any_format_loads_no_heavy_library(shared_run):
    ended = subprocess.run(
        [sys.executable, "-c", READING, shared_run, *STORED], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.count("is intact") == 1 + len(STORED)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_stored_arrays_have_their_tensors_digest(tmp_path, shape):
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "float8_e4m3fn",
    ]
    state = {name: (9 * torch.rand(shape)).to(getattr(torch, name)) for name in names}
    write_tensors(tmp_path / "t.safetensors", state)
    arrays = mapped_arrays(tmp_path / "t.safetensors")
    assert digest(arrays) == digest(state)
    if len(shape) == 2:
        ours, theirs = ({name: each.swapaxes(0, 1)[1:] for name, each in s.items()} for s in (arrays, state))
        assert digest(ours) == digest(theirs)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.parent.name)
def test_the_list_has_every_copy_of_the_ledger_in_each_form(stored, cli):
    entries = list(map(json.loads, (stored / "ledger.jsonl").read_text(encoding="utf-8").splitlines()))
    signed = {each["entry"]: each["time"] for each in entries if each["kind"] == "receipt"}
    expected = [
        (e["client"], e["time"], e["digest"], signed.get(e["index"])) for e in entries if e["kind"] == "copy"
    ]
    as_json = json.loads(cli("ledger", "list", stored, "--json").out)["copies"]
    as_csv = csv.DictReader(cli("ledger", "list", stored, "--csv").out.splitlines())
    for rows in as_json, as_csv:
        assert [
            (row["client"], row["time"], row["digest"], row["receipt"] or None) for row in rows
        ] == expected
    lines = cli("ledger", "list", stored).out.splitlines()[1:]
    assert [line.split()[-1] for line in lines] == [each[0] for each in expected]


def test_names_stay_text_in_a_spreadsheet(run, tmp_path, cli):
    names = ['=HYPERLINK("x")', "+1", "-2", "@a", " =1", "007", "'q", 'a;=1,"b']
    with Recorder(run) as recorder:
        for name in names:
            recorder.enrol(name)
            recorder.record(recorder.copies[0].model_copy(update={"client": name, "stage": "release"}))
    lines = cli("ledger", "list", run, "--csv", "--stage", "release").out.splitlines()
    assert [row[0] for row in csv.reader(lines[1:])] == [f"'{name}" for name in names[:-1]] + names[-1:]
    assert len(next(csv.reader(lines[-1:], delimiter=";"))) == 1


def test_the_list_filters_and_refuses_a_mistyped_name(shared_run, cli):
    outcome = cli("ledger", "list", shared_run, "--client", "client-1", "--round", "2", "--json")
    assert [(each["client"], each["round"]) for each in json.loads(outcome.out)["copies"]] == [
        ("client-1", 2)
    ]
    outcome = cli("ledger", "list", shared_run, "--client", "client1")
    assert outcome.code == 2 and "client-1" in outcome.err


def test_watching_shows_each_change_once_and_ends_with_the_server(run, cli, monkeypatch):
    with Recorder(run) as server:
        model = server.weights(3)
        steps = iter([lambda: None, lambda: server.commit(model, round=4, rule="fedavg"), server.close])
        monkeypatch.setattr(status_command.time, "sleep", lambda _: next(steps)())
        reports = list(map(json.loads, cli("status", run, "--watch", "--json").out.splitlines()))
    assert [(each["round"], each["running"]) for each in reports] == [(3, True), (4, True), (4, False)]


def test_groups_share_one_warning_of_margins(tmp_path, cli, caplog):
    faint = {"aggregation": {"noise": 1e-9}, "clients": {"groups": 2}, "training": {"steps": 2}}
    run = simulate(small_settings(rounds=1, **faint), tmp_path / "run")
    assert caplog.text.count("may not trace") == 1
    (warning,) = (
        each for each in json.loads(cli("status", run, "--json").out)["warnings"] if "not trace" in each
    )
    assert "client-0, client-1, client-2, client-3" in warning


def test_help_describes_arguments(cli):
    assert "finished or in use" in cli("status", "--help").out
    assert "or an export" in cli("ledger", "verify", "--help").out
