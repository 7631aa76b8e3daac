import json


def test_the_scenario_traces_each_leak_and_times_a_language_model(cli, tmp_path):
    assert cli("bench", "models", "--size", "smoke", "--out", tmp_path).code == 0
    leaks, (large,) = (
        json.loads((tmp_path / "models" / "smoke" / f"{name}.json").read_text())["rows"]
        for name in ("leaks", "large")
    )
    assert [(row["released: traced"], row["innocents accused"]) for row in leaks] == [("1/1", 0)] * 3
    kinds = json.loads((tmp_path / "models/smoke/kinds.json").read_text())["rows"]
    assert [(row["hold"], row["innocents"], row["failing"]) for row in kinds] == [("1/1", 0, None)] * 2
    assert large["first copy (s)"] > large["each further copy (s)"] > 0
