import json


def test_distillation_runs(cli, tmp_path):
    assert cli("bench", "distillation", "--size", "smoke", "--out", tmp_path).code == 0
    rows = json.loads((tmp_path / "distillation" / "smoke" / "students.json").read_text())["rows"]
    assert [(row["student"], row["innocents"]) for row in rows] == [
        ("perceptron", 0),
        ("lenet", 0),
        ("residual", 0),
    ]


def test_black_box_runs(cli, tmp_path):
    assert cli("bench", "black-box", "--size", "smoke", "--seed", 0, "--out", tmp_path).code == 0
    rows = json.loads((tmp_path / "black-box" / "smoke" / "black-box.json").read_text())["rows"]
    assert [(row["answers"], row["innocents accused"]) for row in rows] == [("scores", 0), ("labels", 0)]
