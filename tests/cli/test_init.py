import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from fedwitness.cli import threats
from fedwitness.data import load_dataset
from fedwitness.settings import load_settings, parse_settings


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def type_in(monkeypatch):
    return lambda *answers: monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{a}\n" for a in answers)))


def test_the_file_runs(cli, tmp_path):
    assert (
        cli("init", "--rounds", "1", "--clients", "2", "--model", "softmax", "--batch-size", "512").code == 0
    )
    config = tmp_path / "fedwitness.toml"
    config.write_text(config.read_text().replace('# backend = "ray"', 'backend = "inline"'))
    assert cli("simulate", config, "--out", "run").code == 0
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("flags", [["--defaults"], ["--mode", "deployment"], ["--epsilon", "8"]])
def test_what_is_commented_out_is_the_default(cli, tmp_path, flags):
    cli("init", "a.toml", *flags)
    text, count = re.subn(r"(?m)^# (?=\w+ = )", "", (tmp_path / "a.toml").read_text())
    (tmp_path / "b.toml").write_text(text)
    assert count > 8 and load_settings("a.toml") == load_settings("b.toml")


def test_answers_and_flags_write_the_same_file(cli, type_in, tmp_path):
    type_in(
        "cloud",
        "Deployment",
        "",
        "3x32x32",
        "1",
        "7",
        " 4 ",
        "",
        "ten",
        "5",
        "",
        "",
        "0,1",
        "0.1",
        "rfa",
        "8",
        "",
        "",
    )
    outcome = cli("init", "asked.toml")
    for complaint in ("choose one of", "from 2 to 100,000", "whole number", "0.5", "cannot keep"):
        assert complaint in outcome.err
    assert outcome.code == 0 and "fedwitness provision asked.toml" in outcome.out
    flags = "--mode deployment --input-shape 3,32,32 --classes 7 --clients 4 --rounds 5 --lr 0.1 --rule rfa"
    cli("init", "flags.toml", *flags.split())
    assert (tmp_path / "asked.toml").read_text() == (tmp_path / "flags.toml").read_text()
    assert load_settings("asked.toml").deployment.input_shape == (3, 32, 32)


@pytest.mark.parametrize("model", ["code/net.py:make", "code.net:make"])
def test_paths_still_lead_there_from_the_files_folder(cli, tmp_path, model):
    data = tmp_path / 'données "1" \\n # x\n[attack]'
    data.mkdir()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/net.py").touch()
    assert cli("init", "config/a.toml", "--data", data.name, "--model", model).code == 0
    settings = load_settings("config/a.toml")
    module = settings.model.factory.removesuffix(":make").replace(".", "/")
    assert (settings.data.path, settings.attack) == (data, None)
    assert settings.model.folder / f"{module}.py" == tmp_path / "code/net.py"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rounds 0", "--rounds"),
        ("--lr nan", "--lr"),
        ("--data missing.npz", "no file or folder"),
        ("--model missing.py:make", "no file missing.py"),
        ("--classes 3", "does not apply"),
        ("--rule krum --epsilon 1", "cannot keep its promise"),
        ("--attackers 5", "needs at least 11"),
        ("--attackers 0", "1 or more"),
        ("--threat none --attackers 1", "does not apply"),
        ("--threat one-round --mode deployment --model mlp", "leave out model.name"),
        ("--threat one-round --mode deployment --input-shape 30", "needs images"),
        ("--threat one-round --mode deployment --input-shape 1,4,4", "160 weights"),
        ("", "--defaults"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(cli, type_in, tmp_path, flags, cause):
    type_in()
    outcome = cli("init", *flags.split())
    assert outcome.code == 2 and cause in outcome.err
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_on_request(cli, tmp_path):
    (tmp_path / "fedwitness.toml").write_text("rounds = 77")
    assert cli("init", "--defaults").code == 2
    assert cli("init", "--force", "--rounds", "0").code == 2
    assert load_settings("fedwitness.toml").rounds == 77
    assert cli("init", "--force", "--data", "CIFAR-10").code == 0
    assert load_settings("fedwitness.toml").data.name == "cifar10"


@pytest.mark.parametrize(("threat", "kind"), [("anything", "run-off"), ("one-round", "coupling")])
def test_the_settings_for_a_threat_give_its_certificate(cli, tmp_path, threat, kind):
    random = np.random.default_rng(0)
    labels = random.integers(3, size=600)
    rows = [",".join(map(str, [*(random.normal(size=48) + 3 * np.eye(3)[y].repeat(16)), y])) for y in labels]
    (tmp_path / "table.csv").write_text("\n".join(["".join(f"x{at}," for at in range(48)) + "label", *rows]))
    flags = ["--data", "table.csv", "--model", "softmax", "--clients", 5, "--rounds", 3, "--threat", threat]
    outcome = cli("init", "in/a.toml", *flags)
    assert "Cost: " in outcome.out and "fedwitness certify run --attackers 1\n" in outcome.out
    config = tmp_path / "in/a.toml"
    config.write_text(config.read_text().replace('# backend = "ray"', 'backend = "inline"'))
    assert cli("simulate", config, "--out", "run").code == 0
    found = {each["kind"]: each for each in json.loads(cli("certify", "run", "--json").out)["certificates"]}
    assert found[kind]["proved"] and found[kind]["certified_accuracy"] > 0.5


def test_a_threat_is_asked_again_until_it_can_be_met_and_keeps_what_was_chosen(cli, type_in):
    type_in("deployment", "", "", "", 7, "", "", "", "", "0.2", "", "", "one-round", "anything", 4, 2)
    outcome = cli("init")
    assert "leave out training.lr" in outcome.err and "needs at least 9" in outcome.err
    assert "6 of your 7 models must agree" in " ".join(outcome.out.split())
    assert "clients.groups=7, training.epochs=2, training.batch_size=64." in outcome.out
    settings = load_settings("fedwitness.toml")
    assert (settings.clients.groups, settings.training.lr, settings.training.epochs) == (7, 0.2, 2)


@pytest.fixture
def visits(tmp_path):
    rows = [
        f"MRN{at // 5},{50 + at % 47} kg,town {chr(97 + at % 20)},{'ew'[at % 2]},{'+-'[at % 47 < 23]}"
        for at in range(200)
    ]
    (tmp_path / "visits.csv").write_text("\n".join(['patient id,weight,town,"ward ""1.a""",Result', *rows]))
    return ["--data", "visits.csv", "--label", "result"]


def test_it_shows_and_writes_how_each_column_is_read(cli, visits, tmp_path):
    outcome = cli("init", *visits)
    settings = load_settings("fedwitness.toml")
    assert settings.data.columns == {
        "Result": ["+", "-"],
        "patient id": "ignore",
        "weight": "number",
        "town": "ignore",
        'ward "1.a"': ["e", "w"],
    }
    assert re.search(r"town +ignore +its 20 different values", outcome.out) and "e, w" in outcome.out
    assert not re.search("(?i)mrn|town [a-t]\\b", (tmp_path / "fedwitness.toml").read_text())
    assert load_dataset(settings.data).input_shape == (6,)
    bare = parse_settings({"data": {"path": "visits.csv", "label": "result"}})
    assert settings.training.model_dump() == bare.training.model_dump()


def test_an_unclear_column_is_asked_about_with_its_values_or_set_by_a_flag(cli, visits, type_in):
    type_in("", "visits.csv", "", "outcome", "result", *[""] * 8, "maybe", "category", "")
    sys.stdin.isatty = lambda: True
    outcome = cli("init", "asked.toml")
    assert "no column 'outcome'" in outcome.err and "'town s', 'town t'" in outcome.err
    cli("init", "flags.toml", *visits, "--column", "Town=category")
    assert len(load_settings("asked.toml").data.columns["town"]) == 20
    assert load_settings("asked.toml") == load_settings("flags.toml")
    for flag, cause in (("town", "NAME=KIND"), ("town=text", "must be one of"), ("city=date", "lacks")):
        assert cause in cli("init", *visits, "--column", flag).err


def test_the_costs_that_it_quotes_are_those_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/explanation/certificates.md").read_text()
    assert "| 1 | 0 | {}% | | | {}% | | |".format(*threats.ONE_MODEL) in page
    assert "| {}% | {}% |".format(*threats.LINEAR) in page
    for groups, (mnist, fashion) in threats.ELECTIONS.items():
        cells = r"\| {}% \| [\d.]+% \| {}% "
        assert re.search(
            rf"\| {groups} \| {groups // 5} " + cells.format(*mnist) + cells.format(*fashion), page
        )
