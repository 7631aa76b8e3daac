"""The runs that the certificates are measured on. configs/ ships the same settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.mathematics.coupling_bound import largest_safe_rate
from fedwitness.data import DEMO_DATA, load_dataset
from fedwitness.evidence import paths
from fedwitness.models import build_model
from fedwitness.settings import Settings
from fedwitness.settings.task import DataSettings, ModelSettings
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import pick_device
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.tasks import Table, merged, settings_of

# CRFL is the paper's MNIST setting. The rest are chosen to meet the conditions of one certificate each.
CRFL: Table = {
    "rounds": 100,
    "model": {"name": "softmax"},
    "clients": {"count": 20},
    "training": {"steps": 30, "batch_size": 100, "lr": 0.001, "momentum": 0},
    "watermark": {"enabled": False},
    "aggregation": {
        "weights": "equal",
        "update_clip": "off",
        "model_clip": 2,
        "model_clip_slope": 0.1,
        "model_clip_max": 15,
        "noise": 0.01,
    },
    "attack": {"trigger": "faint", "trigger_norm": 0.1, "poison_ratio": 0.05, "round": 10, "scale": 10},
}
TRACEABLE: Table = {
    "rounds": 100,
    "model": {"name": "softmax"},
    "clients": {"count": 20},
    "training": {"steps": 10, "batch_size": 100, "lr": 0.01, "momentum": 0},
    "aggregation": {"weights": "equal", "update_clip": 2},
}
CLIPPED: Table = {
    "rounds": 30,
    "model": {"name": "small-cnn"},
    "clients": {"count": 50},
    "training": {"steps": 8, "batch_size": 32, "lr": 0.03},
    "aggregation": {"weights": "equal", "update_clip": 0.25},
}
CLIPPED_SIGMA = 0.01  # CRFL's smoothing noise
GROUPS: Table = {
    "rounds": 10,
    "model": {"name": "small-cnn"},
    "clients": {"count": 100, "groups": 50},
    "training": {"epochs": 2, "batch_size": 64, "lr": 0.05},
}
HALVED: Table = {"size": 14}  # a change to [data], with which `small-cnn` takes a quarter of the time


def task(bench: Bench, seed: int, base: Table, **changes: Any) -> Settings:
    """`base` on MNIST, with each table in `changes` merged into its own. None removes a table."""
    table = merged(base | {"data": data_table(bench, "mnist")}, changes)
    if bench.size == "smoke":
        table["rounds"], table["data"] = 2, data_table(bench, "mnist")
        table["clients"] = {"count": 6, "groups": min(3, table["clients"].get("groups", 1))}
        table["training"] = table["training"] | {"steps": 2}
        if table.get("attack"):
            table["attack"] = table["attack"] | {"round": 1}
    return settings_of(seed, table)


def train_unscored(settings: Settings, folder: Path) -> Path:
    """Many groups take longer to score after every round than to train."""
    data = load_dataset(data_settings(settings))
    return simulate(settings, folder, dataset=replace(data, x_test=data.x_test[:0], y_test=data.y_test[:0]))


def on_a_backbone(bench: Bench, seed: int, folder: Path, limits: Table | None = None) -> Table:
    """Changes that train only the head of a network which learnt its features from other data: USPS.

    `limits` are the run's own changes to its [data] table.
    """
    base = {"rounds": 3, "clients": {"count": 1}, "training": {}, "watermark": {"enabled": False}}
    table = data_table(bench, "mnist") | (limits or {})
    settings = task(bench, seed, base, data=data_table(bench, "usps") | {"size": table["size"]})
    frozen = {
        "name": "small-cnn",
        "weights": simulate(settings, folder) / paths.GLOBAL,
        "freeze_backbone": True,
    }
    data = load_dataset(DataSettings(**table))
    model = build_model(ModelSettings.model_validate(frozen), data.input_shape, data.classes)
    _, norms = LinearHead(model.to(pick_device()), "head").scores_and_norms(data.x_train)
    return {"model": frozen, "training": {"lr": 0.9 * largest_safe_rate(float(norms.max()), 0)}}


def zeros_and_ones(bench: Bench, file: Path) -> Table:
    """Changes that leave two classes, whose margins outlast a private run's noise with few clients."""
    data = load_dataset(DataSettings(**data_table(bench, "mnist")))
    train, test = data.y_train < 2, data.y_test < 2
    arrays = data.x_train[train], data.y_train[train], data.x_test[test], data.y_test[test]
    np.savez(file, x_train=arrays[0], y_train=arrays[1], x_test=arrays[2], y_test=arrays[3])
    return {"data": {"path": file}}


def data_table(bench: Bench, name: str) -> Table:
    if bench.size == "smoke":
        return {"path": DEMO_DATA, "size": 10, "train_limit": 600, "test_limit": 40}
    return {"path": bench.data(name), "size": 28}
