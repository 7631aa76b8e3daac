import json


def test_text_runs(cli, tmp_path):
    assert cli("bench", "text", "--size", "smoke", "--out", tmp_path).code == 0
    traces, innocents = (
        json.loads((tmp_path / "text" / "smoke" / f"{name}.json").read_text())["rows"]
        for name in ("traces", "innocents")
    )
    assert [row["innocents accused"] for row in traces] == [0, 0]
    assert [(row["scores"], row["accused"]) for row in innocents[:4]] == [(20, 0)] * 4
