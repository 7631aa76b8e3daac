"""Slips at the command line lose nothing, and end with their cause."""

import io
import json
import os
import sys

import pytest

from fedwitness import release
from fedwitness.cli.options import model_from
from fedwitness.errors import InputError
from fedwitness.settings import parse_settings


@pytest.fixture
def leak(run, tmp_path):
    return release(run, "hôpital", tmp_path / "leak.safetensors", new_client=True)


def test_results_are_printed_though_their_files_cannot_be_written(cli, run, leak):
    traced = cli("trace", leak, "--run", run, "--json", "--report", leak / "page.html")
    assert (traced.code, json.loads(traced.out)["accused"]) == (2, ["hôpital"])
    assert "Cannot write the page" in traced.err
    for flag in ("--out", "--report"):
        certified = cli("certify", run, "--samples", 20, "--examples", 2, "--json", flag, leak / "page.html")
        assert certified.code == 2 and json.loads(certified.out)["certificates"]
        assert "Cannot write" in certified.err


def test_an_output_never_replaces_another_kind_of_file_or_evidence(cli, run, shared_run, leak, tmp_path):
    notes = tmp_path / "notes.toml"
    notes.write_text("rounds = 1")
    kept = [notes, run / "ledger.jsonl", run / "models" / "000001.safetensors"]
    before = [path.read_bytes() for path in kept]
    for command in (
        ["release", run, "--client", "client-0"],
        ["attack", "prune", leak, "--run", shared_run, "--client", "client-1"],
        ["synthesize", leak, "--epsilon", 1],
    ):
        for out, cause in zip(kept, ["left as it is", "overwritten", "overwritten"], strict=True):
            outcome = cli(*command, "--out", out)
            assert outcome.code == 2 and cause in outcome.err
    assert [path.read_bytes() for path in kept] == before


def test_an_ascii_terminal_shows_the_accused(cli, run, leak, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert cli("trace", leak, "--run", run).code == 0
    assert rb"h\xf4pital" in terminal.buffer.getvalue()


def test_a_closed_pipe_costs_neither_the_report_nor_the_exit_code(cli, run, leak, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", pipe)
        assert cli("trace", leak, "--run", run, "--report", leak.with_suffix(".html")).code == 0
    assert leak.with_suffix(".html").exists()


def test_a_folder_whose_name_is_not_utf8_can_be_recorded(tmp_path):
    settings = parse_settings({"data": {"path": "é.npz"}}, folder=tmp_path / os.fsdecode(b"caf\xe9"))
    assert json.loads(settings.model_dump_json())["data"]["path"].endswith("caf\ufffd/é.npz")


def test_a_model_is_named_by_its_module_or_its_file(tmp_path):
    (tmp_path / "one_layer.py").write_text("import torch\ndef make(): return torch.nn.Linear(2, 3)")
    assert model_from(f"{tmp_path}/one_layer.py:make").out_features == 3
    with pytest.raises(InputError, match="MODULE:FUNCTION"):
        model_from("a:b:c")
