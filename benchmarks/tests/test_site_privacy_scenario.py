import json


def test_both_sides_run_and_the_releases_trace(cli, tmp_path):
    assert cli("bench", "site-privacy", "--size", "smoke", "--out", tmp_path).code == 0
    plain, ours = json.loads(next(tmp_path.rglob("site-privacy.json")).read_text())["rows"]
    assert [(row["by"], row["epsilon"]) for row in (plain, ours)] == [("plain", 3), ("ours", 3)]
    assert (ours["released"], ours["innocents accused"]) == ("3/3", 0)
