"""DataLens's Table 1: train a classifier on private synthetic images, and test it on real ones."""

from functools import partial
from itertools import product
from statistics import mean
from typing import Any

from fedwitness.privacy.synthesis.sheet import contact_sheet
from fedwitness.research.bench import synthetic
from fedwitness.research.bench.harness import Bench

# Wang et al., DataLens (CCS 2021), Table 1, at delta 1e-5.
PUBLISHED = {
    ("mnist", 1.0): 0.7123,
    ("mnist", 10.0): 0.8066,
    ("fashion-mnist", 1.0): 0.6478,
    ("fashion-mnist", 10.0): 0.7061,
}


def run(bench: Bench) -> None:
    cases = list(product(synthetic.names(bench), synthetic.EPSILONS))
    results = bench.measure_all(
        {
            f"{name}-{epsilon:g}-{seed}": partial(_on_synthetic, bench, name, epsilon, seed)
            for (name, epsilon), seed in product(cases, bench.seeds)
        }
        | {
            f"{name}-real-{seed}": partial(_on_real, bench, name, seed)
            for name, seed in product(synthetic.names(bench), bench.seeds)
        }
    )
    rows = []
    for name, epsilon in cases:
        measured = [results[f"{name}-{epsilon:g}-{seed}"] for seed in bench.seeds]
        scores = [result["accuracy"] for result in measured]
        real = mean(results[f"{name}-real-{seed}"]["accuracy"] for seed in bench.seeds)
        seconds = mean(result["seconds"] for result in measured)
        published = PUBLISHED.get((name, epsilon))
        rows.append([name, epsilon, mean(scores), min(scores), max(scores), published, real, seconds])
    header = ["data", "epsilon", "accuracy", "lowest", "highest", "published", "on real images", "seconds"]
    bench.table("datalens", header, rows)


def _on_synthetic(bench: Bench, name: str, epsilon: float, seed: int) -> dict[str, Any]:
    made, result = synthetic.synthesize_and_score(bench, synthetic.load(bench, name), epsilon, seed)
    (bench.out / f"{name}-{epsilon:g}.png").write_bytes(contact_sheet(made.images, made.labels))
    return result


def _on_real(bench: Bench, name: str, seed: int) -> dict[str, Any]:
    data = synthetic.load(bench, name)
    return {"accuracy": synthetic.classifier_accuracy(bench, data.x_train, data.y_train, data, seed)}
