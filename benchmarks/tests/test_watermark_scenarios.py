import json
import shutil
from pathlib import Path

import pytest
import torch
from runs import small_settings

from fedwitness.settings import load_settings, parse_settings
from fedwitness_benchmarks import tasks, timing
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.survey import points_lost

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def table(cli, tmp_path):
    def rows(scenario, name):
        assert cli("bench", scenario, "--size", "smoke", "--out", tmp_path).code == 0
        return json.loads((tmp_path / scenario / "smoke" / f"{name}.json").read_text())["rows"]

    return rows


def test_main_traces_every_copy(table, tmp_path):
    rows = table("main", "tracing")
    assert [(row["copy"], row["traced"], row["innocents accused"]) for row in rows] == [
        ("delivered", "3/3", 0),
        ("sent", "3/3", 0),
        ("trained", "3/3", 0),
    ]
    assert (tmp_path / "main/smoke/accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("scenario", "name", "traced"),
    [
        ("duw", "table-1", "3/3"),
        ("duw-ablations", "ablations", "3/3"),
        ("duw-clients", "table-6", "5/5"),
        ("duw-networks", "networks", "3/3"),
    ],
)
def test_only_the_default_method_reaches_verdicts(table, scenario, name, traced):
    by_method = {row["method"]: row["traced"] for row in table(scenario, name)}
    assert (by_method["paper's solver"], by_method["default"]) == (None, traced)


def test_collisions_measures_every_baseline(table):
    rows = table("duw-collisions", "table-4")
    assert [row["method"] for row in rows] == [
        "no-decoder",
        "badnets-noise",
        "badnets-0-1",
        "paper",
        "default",
    ]
    assert all(0 <= row["TAcc"] <= 1 for row in rows)


def test_speed_reports_ratios(table, tmp_path):
    rows = table("speed", "speed")
    assert [row["ratio"] for row in rows] == [pytest.approx(row["cost"] / row["baseline"]) for row in rows]
    assert len(rows) == 3
    assert "| fedwitness ledger verify |" in (tmp_path / "speed/smoke/commands.md").read_text()


def test_peak_memory_is_in_megabytes():
    assert 50 < timing.peak_memory(small_settings(rounds=1)) < 10_000


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_says_that_it_needs_a_gpu(cli, tmp_path):
    outcome = cli("bench", "cuda", "--out", tmp_path)
    assert (outcome.code, "needs a CUDA device" in outcome.err) == (2, True)


def test_a_copy_loses_what_the_global_model_lost_and_its_own_share():
    marked = {"curve": [0.5, 0.78, 0.80], "copies": [0.80, 0.79]}
    assert points_lost(marked, {"curve": [0.1, 0.80, 0.81]}, rounds=2) == (1.5, 2.0, 2.5)


@pytest.mark.parametrize("name", ["digits", "cifar10", "cifar100"])
def test_shipped_configurations_are_the_full_size_tasks(name, tmp_path):
    data = tmp_path.resolve() / "data"
    data.mkdir()
    for each in ("mnist", "svhn", "mnist_m", "synth_digits", "usps", "cifar10", "cifar100", "tiny_imagenet"):
        (data / f"{each}.npz").touch()
    shipped = load_settings(shutil.copy(CONFIGS / f"duw-{name}.toml", tmp_path))
    task = getattr(tasks, name)(Bench(tmp_path, data, "full", [0], print))
    assert shipped == parse_settings(task, tmp_path)
