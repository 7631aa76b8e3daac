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
        "on real images": 0.95,
        "seconds": 2,
    }


def test_datalens_is_scored_both_ways_beside_the_published_networks(cli, tmp_path):
    result = cli("bench", "synthesis-datalens", "--size", "smoke", "--out", tmp_path)
    assert result.code == 0, result.err
    rows = json.loads((tmp_path / "synthesis-datalens/smoke/departures.json").read_text())["rows"]
    assert {"published", "published, leaky", "ours"} <= {row["variant"] for row in rows}
    assert all(0 < row["their last"] <= row["their best"] for row in rows)
