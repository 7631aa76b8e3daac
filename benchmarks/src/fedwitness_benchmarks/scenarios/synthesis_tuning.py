"""How the mixture's defaults are chosen: one change at a time, on a validation split."""

from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean
from typing import Any

from fedwitness.data import Dataset
from fedwitness.privacy.synthesis import MixtureRecipe
from fedwitness_benchmarks import synthetic
from fedwitness_benchmarks.harness import Bench

VALIDATION_SHARE = 1 / 6  # 10,000 of 60,000 images, as many as the test split has
IMAGES = 20_000  # fewer than the source has, to save time
STANDARD_STEPS = 400  # of the classifier, which would otherwise take most of the time
CHANGES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "15 images a teacher": {"shard_size": 15},
    "threshold at 2 sigma": {"threshold": 2.0},
    "half the basis": {"dimension": MixtureRecipe.dimension // 2},
    "twice the queries": {"stages": tuple((share, 2 * queries) for share, queries in MixtureRecipe.stages)},
    "half the top-k": {"top_k_share": MixtureRecipe.top_k_share / 2},
    "half the fakes": {"voters_per_fake": MixtureRecipe.voters_per_fake * 2},
    "twice the fakes": {"voters_per_fake": MixtureRecipe.voters_per_fake / 2},
    "less spread": {"spread": MixtureRecipe.spread * 0.7},
    "more spread": {"spread": MixtureRecipe.spread * 1.3},
    "no warp": {"warp": 0.0},
    "more warp": {"warp": MixtureRecipe.warp * 1.6},
    "no grain": {"grain": 0.0},
}


def run(bench: Bench) -> None:
    changes = list(CHANGES)[:2] if bench.size == "smoke" else list(CHANGES)
    cases = list(product(synthetic.names(bench), synthetic.EPSILONS if bench.size == "full" else (1.0,)))
    results = bench.measure_all(
        {
            _key(change, *case, seed): partial(_validation_score, bench, change, *case, seed)
            for seed, change, case in product(bench.seeds, changes, cases)
        }
    )
    rows = []
    for change in changes:
        scores = [mean(results[_key(change, *case, seed)] for seed in bench.seeds) for case in cases]
        rows.append([change, *scores, mean(scores)])
    columns = [f"{name}, epsilon {epsilon:g}" for name, epsilon in cases]
    bench.table("tuning", ["change", *columns, "mean"], rows)


def _key(change: str, name: str, epsilon: float, seed: int) -> str:
    return f"{name}-{epsilon:g}-{change.replace(' ', '-')}-{seed}"


def _validation_score(bench: Bench, change: str, name: str, epsilon: float, seed: int) -> float:
    whole = synthetic.load(bench, name)
    x, y, cut = whole.x_train, whole.y_train, round(len(whole.y_train) * (1 - VALIDATION_SHARE))
    data = Dataset(x[:cut], y[:cut], x[cut:], y[cut:], whole.domain_train[:cut])
    recipe = replace(MixtureRecipe(), **CHANGES[change])
    steps = synthetic.STEPS if bench.size == "full" else STANDARD_STEPS
    _, result = synthetic.synthesize_and_score(bench, data, epsilon, seed, recipe, min(IMAGES, cut), steps)
    return float(result["accuracy"])
