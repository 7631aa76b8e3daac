"""The federations that the watermark benchmarks train, as tables of settings for each size."""

from dataclasses import replace
from typing import Any

import torch

from fedwitness.data import DEMO_DATA, Dataset
from fedwitness.settings import Settings, parse_settings
from fedwitness_benchmarks import settings_log
from fedwitness_benchmarks.harness import Bench

Table = dict[str, Any]

UNMARKED: Table = {"watermark": {"enabled": False}}
_NO_BOUNDS = {"update_clip": "off", "model_clip": "off", "noise": "off"}
PLAIN_FEDAVG: Table = UNMARKED | {"aggregation": _NO_BOUNDS}
# The paper averages the replies as they are, marks and all.
PAPER: Table = {
    "watermark": {"solver": "paper", "encoder": "learned"},
    "aggregation": _NO_BOUNDS | {"rebase": False},
}

_SMOKE: Table = {
    "rounds": 2,
    "data": {"name": DEMO_DATA.stem, "size": 8, "train_limit": 240, "test_limit": 100},
    "clients": {"count": 3},
    "training": {"lr": 0.05, "batch_size": 16},
    "watermark": {"triggers": 16},
}
# A small network leaves time for enough rounds: a model that is still at chance has no accuracy to lose.
_SMALL: Table = {"model": {"name": "small-cnn"}, "watermark": {"triggers": 100}}
SMOKE_PAPER: Table = {"watermark": {"encoder": "pattern", "steps": 2}}  # training an encoder takes seconds


def merged(*tables: Table) -> Table:
    """Later tables override earlier ones, key by key."""
    result: Table = {}
    for table in tables:
        for key, value in table.items():
            result[key] = result.get(key, {}) | value if isinstance(value, dict) else value
    return result


def settings_of(seed: int, *tables: Table) -> Settings:
    table = merged({"seed": seed, "simulation": {"backend": "inline"}}, *tables)
    settings_log.note(table)
    return parse_settings(table)


def split_test(data: Dataset) -> tuple[Dataset, Dataset]:
    """With a quarter of the test split, for the server, and with the rest, which it must not see."""
    servers = torch.arange(len(data.y_test)) % 4 == 0
    ours, rest = (
        replace(data, x_test=data.x_test[rows], y_test=data.y_test[rows]) for rows in (servers, ~servers)
    )
    return ours, rest


def paper_method(bench: Bench, start_round: int) -> Table:
    smoke = SMOKE_PAPER if bench.size == "smoke" else {}
    return merged(PAPER, {"watermark": {"start_round": start_round}}, smoke)


def late_start(task: Table) -> int:
    """The paper's solver takes longer than training, so below full size it marks only the last rounds."""
    return max(task["rounds"] * 3 // 4 + 1, task["rounds"] - 9)


def fashion(bench: Bench) -> Table:
    if bench.size == "smoke":
        return _SMOKE
    return {
        "rounds": 20,
        "data": {"path": bench.data("fashion-mnist"), "partition": "dirichlet", "alpha": 0.5},
        "clients": {"count": 40},
    }


def digits(bench: Bench) -> Table:
    """One domain a client, ten clients a domain."""
    if bench.size == "smoke":
        return _SMOKE
    names = ["mnist", "svhn", "mnist_m", *(["synth_digits"] if bench.size == "full" else [])]
    full = {
        "rounds": 150,
        "model": {"name": "digits-cnn"},
        "data": {"domains": [bench.data(name) for name in names], "partition": "domains", "size": 28},
        "clients": {"count": 10 * len(names)},
        "watermark": {"ood": bench.data("usps"), "triggers": 500},
    }
    if bench.size == "full":
        return full
    equal_domains = {"data": {"train_limit": 3000, "test_limit": 1000}}
    schedule = {"rounds": 80, "clients": {"per_round": 12}, "training": {"lr": 0.02, "batch_size": 16}}
    return merged(full, _SMALL, equal_domains, schedule)


def cifar10(bench: Bench) -> Table:
    if bench.size == "smoke":
        return _SMOKE
    full = {
        "rounds": 300,
        "model": {"name": "preresnet-18"},
        "data": {"path": bench.data("cifar10"), "partition": "classes", "classes_per_client": 3},
        "clients": {"count": 100},
        "watermark": {"ood": bench.data("tiny_imagenet"), "triggers": 500},
    }
    if bench.size == "full":
        return full
    # With momentum or ten times this rate, clients of three classes pull a learnt model apart.
    training = {"lr": 0.003, "momentum": 0, "batch_size": 25}
    return merged(full, _SMALL, {"rounds": 24, "clients": {"per_round": 25}, "training": training})


def cifar100(bench: Bench) -> Table:
    """At full size only."""
    return {
        "rounds": 300,
        "model": {"name": "preresnet-50"},
        "data": {"path": bench.data("cifar100"), "partition": "dirichlet", "alpha": 0.5},
        "clients": {"count": 100},
        "watermark": {"ood": bench.data("tiny_imagenet"), "triggers": 500},
    }


def brief_runs(bench: Bench) -> dict[str, Table]:
    """For each model, one short round on the shipped sample, at the shape that the model is used for."""
    if bench.size == "smoke":
        return {"small-cnn": merged(_SMOKE, SMOKE_PAPER, {"rounds": 1})}
    shapes = {"preresnet-18": (3, 32), "digits-cnn": (3, 28), "small-cnn": (1, 28)}
    return {
        name: {
            "rounds": 1,
            "model": {"name": name},
            "data": {"name": DEMO_DATA.stem, "channels": channels, "size": size, "test_limit": 50},
            "clients": {"count": 2, "per_round": 1},
            "training": {"steps": 4},
        }
        for name, (channels, size) in shapes.items()
    }
