import json
import re

from fedwitness.cli import tour


def test_the_demo_names_the_leaker_and_writes_a_report(cli, tmp_path, monkeypatch, caplog):
    smaller = tour.CONFIGURATION.replace("rounds = 10", "rounds = 2").replace("[data]", "[data]\nsize = 14")
    monkeypatch.setattr(tour, "CONFIGURATION", smaller)
    outcome = cli("demo", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    leaker = re.search(r"(client-\d), picked at random", outcome.out)[1]
    assert f"copy given to {leaker}." in outcome.out and "NO MATCH" in outcome.out
    assert (
        "   PROVED against this: Anything that any 2 clients did or could do, in every round" in outcome.out
    )
    assert float(re.search(r"([\d.]+)% are certified", outcome.out)[1]) > 60
    assert "client-10" not in caplog.text
    assert leaker in (tmp_path / "report.html").read_text(encoding="utf-8")
    traced = cli("trace", tmp_path / "leaked.pt", "--run", tmp_path / "run", "--json")
    assert json.loads(traced.out)["accused"] == [leaker]


def test_the_demo_overwrites_nothing(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("demo", "--out", tmp_path).code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
