"""The commands of the README and the tutorial, run as printed in an empty folder, on less training."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit
from flwr.serverapp.strategy import FedAvg
from manual import ROOT, blocks, run_script
from torch import nn

import fedwitness
from fedwitness.errors import EXIT_NOBODY_TRACED


@pytest.fixture
def shell(cli, tmp_path, monkeypatch):
    """Runs a line, and returns its exit code and output. Python stays in this process, to load torch once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLONE", str(ROOT))

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "fedwitness":
            outcome = cli(*arguments)
            return outcome.code, outcome.out + outcome.err
        if program == "python":
            (script,) = map(Path.resolve, map(Path, arguments))
            run_script(script)
        elif program != "pip":  # fedwitness is installed already
            subprocess.run(line, shell=True, check=True)
        return 0, ""

    return run


def test_the_tutorial_prints_what_it_says(shell):
    verdicts, output = [], ""
    for language, text in blocks("docs/tutorial.md"):
        if language == "python":  # its first line names the file
            Path(text.split()[1]).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                code, output = shell(line)
                assert code == (EXIT_NOBODY_TRACED if "global.safetensors" in line else 0), output
        else:
            assert text in output
            verdicts.append(text.partition(":")[0])
    assert verdicts == ["TRACED", "TRACED", "INCONCLUSIVE"]
    assert "client-2" in Path("report.html").read_text(encoding="utf-8")


def test_the_readmes_commands_lead_to_a_verdict_and_certificates(shell, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n" * 50))  # Enter, at each of init's questions
    outputs = {}
    for line in readme_lines("fedwitness "):
        command = line.split()[1]
        code, outputs[command] = shell(line)
        assert code == 0, outputs[command]
        if command == "init":
            settings = tomlkit.parse(Path("fedwitness.toml").read_text())
            settings["rounds"] = 1
            settings["data"].update(train_limit=400, test_limit=5)
            Path("fedwitness.toml").write_text(tomlkit.dumps(settings))
    assert "copy given to client-3." in outputs["trace"]
    assert "clipped-update" in outputs["certify"]
    assert "client-3" in Path("report.html").read_text(encoding="utf-8")


def test_the_readmes_wrapper_can_be_built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    names = {"fedwitness": fedwitness, "FedAvg": FedAvg, "model": model}
    exec(dict(blocks("README.md"))["python"], names)
    names["strategy"].close()
    assert isinstance(names["strategy"], fedwitness.WitnessStrategy)


def test_the_readmes_scripts_can_be_started():
    """They install packages, so they are not run here. tests/test_demo.py runs the demo itself."""
    scripts = [ROOT / line.split()[0] for line in readme_lines("scripts/")]
    assert scripts and all(os.access(script, os.X_OK) for script in scripts)


def readme_lines(start):
    return [line for _, text in blocks("README.md") for line in text.splitlines() if line.startswith(start)]
