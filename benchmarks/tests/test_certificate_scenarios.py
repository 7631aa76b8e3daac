import json

import pytest


@pytest.mark.parametrize(
    ("scenario", "holds"),
    [
        ("crfl", lambda row: row["proved"] == (row["certificate"] == "coupling")),
        ("smoothing", lambda row: row["ours, s"] > 0),
        ("certificates", lambda row: row["proved"] and row["traced"] == row["clients"]),
        ("groups", lambda row: (row["certified"] is None) == (row["groups"] == 1)),
        ("twins", lambda row: row["of which changed"] == 0),
    ],
)
def test_scenario_runs_at_smoke_size(cli, tmp_path, scenario, holds):
    assert cli("bench", scenario, "--size", "smoke", "--out", tmp_path).code == 0
    rows = json.loads((tmp_path / scenario / "smoke" / f"{scenario}.json").read_text())["rows"]
    assert rows
    assert all(map(holds, rows))
