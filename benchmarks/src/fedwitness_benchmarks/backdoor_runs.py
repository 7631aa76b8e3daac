"""The federation that the backdoor benchmarks attack. As DBA's does, it starts from a trained model."""

import json
import math
import statistics
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedwitness.client.training import train_locally
from fedwitness.data import Dataset, load_dataset
from fedwitness.evidence import paths
from fedwitness.evidence.entries import Checkpoint
from fedwitness.evidence.recording import serialised
from fedwitness.models import build_model
from fedwitness.settings import Settings
from fedwitness.settings.attack import AttackSettings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.tensors import pick_device, state_of
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench


def federation(bench: Bench) -> tasks.Table:
    task = tasks.UNMARKED | {"training": {"batch_size": 64}, "aggregation": {"weights": "equal"}}
    if bench.size == "smoke":
        data = {"name": "fashion-mnist-sample", "size": 12, "train_limit": 200, "test_limit": 100}
        return task | {"data": data, "clients": {"count": 5}}
    limits = {} if bench.size == "full" else {"size": 14, "train_limit": 30_000, "test_limit": 1000}
    data = {"path": bench.data("mnist"), "partition": "dirichlet"} | limits
    return task | {"data": data, "clients": {"count": 100, "per_round": 10}}


def attacked_run(seed: int, task: tasks.Table, *changes: tasks.Table) -> dict[str, Any]:
    """Success and accuracy in each round. The starting model is trained as `task` says, for one epoch."""
    data, weights = _trained(tasks.settings_of(seed, task).model_dump_json())
    rounds: list[Checkpoint] = []
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "start.safetensors")
        start.write_bytes(weights)
        settings = tasks.settings_of(seed, task, *changes, {"model": {"weights": start}})
        out = simulate(settings, Path(folder, "run"), dataset=data, on_round=rounds.append)
        lines = [json.loads(line) for line in (out / paths.METRICS).read_bytes().splitlines()]
    assert settings.attack
    return {
        "success": [line["attack_success"] for line in lines],
        "accuracy": [line["accuracy"] for line in lines],
        **_norms(rounds, settings.attack),
    }


def _norms(rounds: list[Checkpoint], attack: AttackSettings) -> dict[str, float | None]:
    """How the attackers' updates compare with the honest ones. A TopAgg ballot has no norm."""
    honest, hostile, clipped = [], [], 0
    for each in rounds:
        team = {client_name(at) for at in attack.attackers if attack.strikes(at, each.round)}
        norms = {part.client: part.norm for part in each.contributions if part.norm is not None}
        honest += [length for client, length in norms.items() if client not in team]
        hostile += [length for client, length in norms.items() if client in team]
        clipped += sum(norms.get(client, 0) > (each.update_clip or math.inf) for client in team)
    return {
        "median_update_norm": statistics.median(honest) if honest else None,
        "median_attack_norm": statistics.median(hostile) if hostile else None,
        "attacks_clipped": clipped,
    }


@lru_cache(maxsize=1)
def _trained(settings_json: str) -> tuple[Dataset, bytes]:
    """Settings come as text, since they hold lists and so cannot be a cache's key."""
    settings = Settings.model_validate_json(settings_json)
    assert settings.data
    data = load_dataset(settings.data)
    model = build_model(settings.model, data.input_shape, data.classes, settings.seed).to(pick_device())
    train_locally(model, data.x_train, data.y_train, settings.training, settings.seed)
    return data, serialised(state_of(model))
