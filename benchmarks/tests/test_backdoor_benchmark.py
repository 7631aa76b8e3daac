import json


def test_the_adaptive_scenario_measures_an_attack_beside_its_control(cli, tmp_path):
    outcome = cli("bench", "backdoor-adaptive", "--size", "smoke", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    folder = tmp_path / "backdoor-adaptive" / "smoke"
    rows = json.loads((folder / "backdoor-adaptive.json").read_text())["rows"]
    assert [row["attack"] for row in rows] == ["trigger-alone", "spread"]
    assert rows[1]["attacks clipped"] == 0
    assert (folder / "backdoor-adaptive.png").read_bytes().startswith(b"\x89PNG")
