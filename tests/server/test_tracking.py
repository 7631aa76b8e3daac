"""Metrics in real TensorBoard files and a real MLflow store, and the sites' own in status and the report."""

import json

import numpy as np
import pytest
import torch
from runs import small_settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedwitness import simulate
from fedwitness.errors import InputError
from fedwitness.evidence.evaluations import numbers_in
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.server.tracking import Tracker
from fedwitness.settings.app import MetricsSettings


def test_a_resumed_run_has_one_curve_in_each_store(tmp_path, cli, capsys):
    uri, run = f"sqlite:///{tmp_path}/hunter2.db", tmp_path / "run"
    tables = {"metrics": {"tensorboard": tmp_path / "logs", "mlflow": uri}, "clients": {"evaluate": True}}
    for rounds in (1, 2):
        simulate(small_settings(rounds=rounds, **tables), run, resume=True)
    assert "round 2: " in capsys.readouterr().err
    accuracies = [each.accuracy for each in Evidence.open(run).checkpoints if each.finishes_round]
    report = json.loads(cli("status", run, "--json").out)
    of_sites = [each["evaluation"]["accuracy"] for each in report["history"]]

    from mlflow import MlflowClient  # only now, with its telemetry turned off

    client = MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("fedwitness").experiment_id])
    (folder,) = (tmp_path / "logs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    for name, expected in (("round/accuracy", accuracies), ("sites/accuracy", of_sites)):
        for curve in (client.get_metric_history(tracked.info.run_id, name), events.Scalars(name)):
            assert [point.step for point in curve] == [1, 2]
            assert [point.value for point in curve] == pytest.approx(expected)
    own = report["sites"][0]
    assert tracked.data.metrics[f"site/{own['name']}/accuracy"] == own["evaluation"]["metrics"]["accuracy"]
    assert b"hunter2" not in (run / "ledger.jsonl").read_bytes()
    assert cli("report", run, "--out", tmp_path / "r.html").code == 0
    assert f"{of_sites[-1]:.4g}" in (tmp_path / "r.html").read_text()


def test_a_store_that_cannot_be_opened_stops_the_start_and_hides_its_password(tmp_path):
    with pytest.raises(InputError, match=r"metrics\.mlflow") as caught:
        simulate(small_settings(metrics={"mlflow": "nothing://me:hunter2@host/x"}), tmp_path / "run")
    assert "hunter2" not in str(caught.value)


def test_a_sites_metrics_are_few_finite_and_printable(caplog):
    given = {"loss": float("nan"), "curve": [1.0], "../a\x1b[2J": 1, "": 2} | {f"m{n}": n for n in range(50)}
    assert numbers_in(given) == {"../a_[2J": 1} | {f"m{n}": n for n in range(31)}
    assert "'loss', 'curve'" in caplog.text


def test_an_outage_stops_no_resumed_run_and_loses_no_metric(run, tmp_path):
    (logs := tmp_path / "logs").touch()  # a file, where the store's folder should be
    metrics = {"f": np.float32(0.5), "i": np.int64(7), "t": torch.tensor([2.0]), "a": np.array(3)}
    metrics |= {f"m{n}": n for n in range(20)}
    with Recorder(run) as recorder:
        tracker = Tracker(MetricsSettings(tensorboard=logs), recorder)
        tracker.log("central", metrics, 4)
        logs.unlink()
    events = EventAccumulator(str(next(logs.iterdir()))).Reload()
    assert {name: events.Scalars(f"central/{name}")[0].value for name in metrics} == metrics
