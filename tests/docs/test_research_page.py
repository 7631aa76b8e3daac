"""The pages on own rules, attacks and sweeps, run as printed on less data. Their defences must defend."""

import json
import shlex
from pathlib import Path

import pytest
from manual import blocks

SMALLER = "data.size=12", "data.train_limit=600", "data.test_limit=200", "rounds=2", "device=cpu"
OPTIONS = [word for each in SMALLER for word in ("--set", each)]


@pytest.fixture
def printed(cli, tmp_path, monkeypatch):
    """Writes the page's files, and gives a way to run a line."""
    monkeypatch.chdir(tmp_path)
    for language, text in blocks("docs/how-to/research.md"):
        if language != "sh":  # its first line names the file
            Path(text.split()[1]).write_text(text)

    def run(line):
        _, command, *arguments = shlex.split(line)
        outcome = cli(command, *OPTIONS * (command != "report"), *arguments)
        assert outcome.code == 0, outcome.err
        return outcome.out + outcome.err

    return run


@pytest.mark.parametrize("page", ["research", "sweeps"])
def test_the_commands_work_and_show_the_attacks_success(printed, page):
    lines = (
        line for kind, text in blocks(f"docs/how-to/{page}.md") if kind == "sh" for line in text.splitlines()
    )
    *_, trained, reported = (printed(line.replace("--seeds 3", "--seeds 1")) for line in lines)
    assert "attack success" in trained and "attack success" in reported


def test_each_rule_resists_attacks_that_ruin_a_mean(printed):
    rules = "aggregation.rule=fedavg,rules:centred_clipping,rules:fltrust"
    tables = '{kind="attacks:sign_flip"},{kind="attacks:inner_product",scale=2},{kind="attacks:alie"}'
    team = "--set 'attack.clients=[0,1,2]' --set attack.shots=multi --set training.lr=0.1 --set rounds=10"
    printed(
        f"fedwitness sweep study.toml --out sweep --seeds 1 --vary {rules} --vary 'attack={tables}' {team}"
    )
    rows = json.JSONDecoder().raw_decode(printed("fedwitness report sweep --json"))[0]["rows"]
    flipped, opposed, hidden = (
        [r["metrics"]["central/accuracy"]["mean"] for r in rows[at::3]] for at in range(3)
    )
    for mean, *defended in (flipped, opposed):
        assert mean < 0.2 < 0.3 < min(defended), (flipped, opposed)
    assert min(hidden) > 0.3
