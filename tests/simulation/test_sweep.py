"""`fedwitness sweep`, and its report."""

import json
import statistics

import pytest
from reports.pages import read_page

from fedwitness.evidence.run_folder import RunFolder
from fedwitness.evidence.sweeps import trial_folder
from fedwitness.simulation import sweep as sweeping

CONFIG = """rounds = 2
device = "cpu"
data = { name = "fashion-mnist-sample", size = 10, train_limit = 240, test_limit = 100 }
model.name = "softmax"
clients.count = 3
watermark.enabled = false
aggregation.noise = "off"
simulation.backend = "inline"
attack.shots = "multi"
"""
RULES = "--vary", "aggregation.rule=fedavg,median"


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.toml").write_text(CONFIG)
    return lambda *options: cli("sweep", "run.toml", "--out", "sweep", *options)


def rows(cli):
    return json.loads(cli("report", "sweep", "--json", "--out", "page.html").out)["rows"]


def ledgers(folder):
    return {path: path.read_bytes() for path in folder.glob("sweep/*/*/ledger.jsonl")}


def test_the_report_has_the_means_of_runs_that_simulate_would_give(sweep, cli, tmp_path, monkeypatch):
    calls = []
    for name in ("load_dataset", "run_federation"):
        real = getattr(sweeping, name)
        monkeypatch.setattr(sweeping, name, lambda *a, f=real, n=name, **k: calls.append(n) or f(*a, **k))
    outcome = sweep(*RULES, "--seeds", 3, "--set", "seed=5")
    assert (outcome.code, calls) == (0, ["load_dataset", *["run_federation"] * 3]), outcome.err

    alone = []
    for seed in (5, 6, 7):
        changes = "--set", f"seed={seed}", "--set", "aggregation.rule=median"
        assert cli("simulate", "run.toml", "--out", seed, *changes).code == 0
        alone.append(json.loads((tmp_path / str(seed) / "metrics.jsonl").read_text().splitlines()[-1]))
    fedavg, median = rows(cli)
    assert [row["settings"] for row in (fedavg, median)] == [
        {"aggregation.rule": r} for r in ("fedavg", "median")
    ]
    for metric in ("accuracy", "attack_success"):
        values, found = [each[metric] for each in alone], median["metrics"][f"central/{metric}"]
        mean, error = statistics.mean(values), statistics.stdev(values) / 3**0.5
        assert found["values"] == values and error > 0
        assert (found["mean"], found["standard_error"]) == pytest.approx((mean, error))
        assert found["curve"][-1]["mean"] == found["mean"]
        for text in (outcome.out, cli("report", "sweep").out, read_page(tmp_path / "page.html")):
            assert f"{mean:.1%} ± {100 * error:.1f}" in text and "attack success" in text


def test_a_stopped_sweep_goes_on_and_a_wider_one_keeps_what_is_done(sweep, cli, tmp_path, monkeypatch):
    def stop(checkpoint, rounds):
        if checkpoint.rule == "median":
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr("fedwitness.reports.progress.show_round", stop)
        assert "The same command goes on" in sweep(*RULES, "--seeds", 1).err
    fedavg, median = rows(cli)
    assert fedavg["metrics"]["central/accuracy"]["standard_error"] is None and median["metrics"] == {}
    assert "0 of 1" in read_page(tmp_path / "page.html")

    before, outcome = ledgers(tmp_path), sweep(*RULES, "--seeds", 2)
    assert outcome.code == 0 and "Run 1 of" not in outcome.err and outcome.err.count("round 1/2") == 2
    after = ledgers(tmp_path)
    assert len(after) == 4 and all(after[path].startswith(content) for path, content in before.items())
    assert {RunFolder.open(path.parent).latest.round for path in after} == {2}

    assert sweep(*RULES, "--seeds", 2, "--set", "rounds=1").code == 0
    assert [len(row["metrics"]["central/accuracy"]["curve"]) for row in rows(cli)] == [1, 1]

    refused = sweep(*RULES, "--seeds", 3, "--set", "training.lr=0.2")
    assert refused.code == 2 and "training.lr: was 0.01, is 0.2" in refused.err
    assert ledgers(tmp_path) == after


def test_a_run_that_fails_is_named_and_stops_no_other(sweep, cli, tmp_path):
    outcome = sweep("--vary", "attack={target = 10},,{target = 1}", "--seeds", 1)
    assert outcome.code == 2 and "classes run from 0 to 9" in outcome.err and "1 of 3 runs" in outcome.err
    failed, honest, attacked = (row["metrics"] for row in rows(cli))
    assert (len(failed), len(honest), len(attacked)) == (0, 1, 2)
    assert "classes run from 0 to 9" in read_page(tmp_path / "page.html")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--vary", "training.lr=0.1,-1"], "With training.lr=-1: run.toml, as changed, cannot be used"),
        (["--vary", "seed=1,2"], "--seeds gives"),
        (["--vary", "rounds=1,1"], "twice"),
        (["--vary", "rounds=1,2", "--set", "rounds=3"], "both --set and --vary"),
        (["--vary", "rounds=1,2", "--seeds", 5000], "at most 2,000"),
        (["--out", "."], "neither an empty folder nor a sweep"),
    ],
)
def test_a_mistake_shows_before_any_training(sweep, tmp_path, options, cause):
    outcome = sweep(*options)
    assert (outcome.code, cause in outcome.err) == (2, True), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["run.toml"]


def test_no_value_names_a_folder_elsewhere_or_another_values():
    values = ["../../x", "a/b", "a_b", "A_b", "é" * 300, "é" * 301, None, [1, 2], ".", 1, "1"]
    names = [trial_folder({"key": value}, 0) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(name.count("/") == 1 and name[0] != "." and len(name) < 130 for name in names)
