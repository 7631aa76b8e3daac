import json


def test_the_scenario_tells_bounds_that_bind_from_those_that_follow(cli, tmp_path):
    assert cli("bench", "defaults", "--size", "smoke", "--out", tmp_path).code == 0
    rows = json.loads((tmp_path / "defaults" / "smoke" / "defaults.json").read_text())["rows"]
    change = {row["arm"]: row["change (points, or % of RMSE)"] for row in rows}
    assert abs(change["bounds"]) < 1 and change["fixed"] > 3
