"""The time to count noisy models' votes, against a loop over models and the bare matrix product."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fedwitness.certify.smoothing import count_votes
from fedwitness.data import as_inputs, load_dataset
from fedwitness.models import build_model
from fedwitness.settings.task import ModelSettings
from fedwitness.simulation.sites import data_settings
from fedwitness.tensors import pick_device
from fedwitness_benchmarks.certified_tasks import CRFL, task
from fedwitness_benchmarks.harness import Bench
from fedwitness_benchmarks.timing import seconds_of

SIGMA, REPEATS = 0.01, 3  # CRFL's noise; the fastest of a few repeats counts
CASES = {"softmax": 10_000, "small-cnn": 10}  # each model's number of inputs: few for the slow network


def run(bench: Bench) -> None:
    models, device = 10 if bench.size == "smoke" else 1000, pick_device().type
    results = bench.measure_all(
        {f"{name}-{device}": partial(_measure, bench, name, models) for name in CASES}
    )
    bench.table(
        "smoothing",
        ["model", "models", "inputs", "ours, s", "loop, s", "matrix product, s", "loop / ours"],
        [
            [key, models, r["inputs"], r["ours"], r["loop"], r.get("product"), r["loop"] / r["ours"]]
            for key, r in results.items()
        ],
    )


def _measure(bench: Bench, name: str, models: int) -> dict[str, float]:
    data, device = load_dataset(data_settings(task(bench, 0, CRFL))), pick_device()
    model = build_model(ModelSettings.model_validate({"name": name}), data.input_shape, data.classes)
    model, inputs = model.to(device).eval(), as_inputs(data.x_test[: CASES[name]]).to(device)
    ways: dict[str, Callable[[], object]] = {
        "ours": partial(count_votes, model, inputs, SIGMA, models),
        "loop": partial(_loop, model, inputs, models, data.classes),
    }
    if name == "softmax":
        weights = torch.randn(inputs[0].numel(), models * data.classes, device=device)
        ways["product"] = lambda: [float((x @ weights)[0, 0]) for x in inputs.flatten(1).split(1000)]
    return {"inputs": len(inputs)} | {
        way: min(seconds_of(f) for _ in range(REPEATS)) for way, f in ways.items()
    }


@torch.no_grad()
def _loop(model: nn.Module, inputs: Tensor, models: int, classes: int) -> Tensor:
    noisy, votes = copy.deepcopy(model), inputs.new_zeros(len(inputs), classes)
    for _ in range(models):
        for target, weight in zip(noisy.parameters(), model.parameters(), strict=True):
            target.copy_(weight + SIGMA * torch.randn_like(weight))
        votes += nn.functional.one_hot(noisy(inputs).argmax(1), classes)
    return votes.cpu()
