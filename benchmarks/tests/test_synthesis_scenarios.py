import json


def test_the_table_sums_up_the_stored_measurements(cli, tmp_path):
    stored = tmp_path / "synthesis" / "smoke" / "measurements"
    stored.mkdir(parents=True)
    for key, accuracy in {
        "1-0": 0.5,
        "1-1": 0.7,
        "10-0": 0.8,
        "10-1": 0.8,
        "real-0": 1,
        "real-1": 0.9,
    }.items():
        record = {"result": {"accuracy": accuracy, "seconds": 2}, "hardware": "an abacus"}
        (stored / f"sample-{key}.json").write_text(json.dumps(record))
    result = cli("bench", "synthesis", "--size", "smoke", "--seed", 0, "--seed", 1, "--out", tmp_path)
    assert result.code == 0, result.err
    assert json.loads((stored.parent / "accuracy.json").read_text())["rows"][0] == {
        "data": "sample",
        "epsilon": 1,
        "accuracy": 0.6,
        "lowest": 0.5,
        "highest": 0.7,
        "published": None,
        "on real images": 0.95,
        "seconds": 2,
    }
