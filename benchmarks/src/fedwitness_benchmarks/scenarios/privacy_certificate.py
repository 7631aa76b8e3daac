"""The certificate from privacy: certified accuracy over repeated private runs, by the number of attackers."""

from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Sampling
from fedwitness.data import load_dataset
from fedwitness.simulation.simulate import simulate
from fedwitness_benchmarks import tasks
from fedwitness_benchmarks.harness import Bench

EPSILONS = (1, 8)  # as in `privacy`
ATTACKERS = (0, 1, 2, 3)  # the columns of the table
# Small runs, as there are many.
SMALL: tasks.Table = {
    "rounds": 2,
    "device": "cpu",
    "model": {"name": "softmax"},
    "data": {"partition": "iid", "size": 10, "train_limit": 12_000, "test_limit": 2000},
    "clients": {"count": 200},
    "training": {"lr": 0.3, "batch_size": 20},
}


def run(bench: Bench) -> None:
    runs = 2 if bench.size == "smoke" else 50
    results = bench.measure_all(
        {
            f"{epsilon}-{seed}": partial(_certified_accuracies, bench, epsilon, seed, runs)
            for seed, epsilon in product(bench.seeds, EPSILONS)
        }
    )
    rows = [
        [
            epsilon,
            runs,
            *map(fmean, zip(*(results[f"{epsilon}-{seed}"] for seed in bench.seeds), strict=True)),
        ]
        for epsilon in EPSILONS
    ]
    bench.table("privacy-certificate", ["epsilon", "runs", *(f"{k} attackers" for k in ATTACKERS)], rows)


def _certified_accuracies(bench: Bench, epsilon: float, seed: int, runs: int) -> list[float]:
    size = {} if bench.size == "smoke" else SMALL
    privacy = {"privacy": {"epsilon": epsilon}}
    settings = tasks.settings_of(seed, tasks.fashion(bench), size, tasks.UNMARKED, privacy)
    assert settings.data is not None
    data = load_dataset(settings.data)
    with TemporaryDirectory() as temporary:
        folders = [simulate(settings, Path(temporary) / str(each), dataset=data) for each in range(runs)]
        result = certify_run(
            folders, sampling=Sampling.given(samples=10), data=(data.x_test, data.y_test), device="cpu"
        )
    certificate = result["privacy"]
    correct, tolerated = certificate.correct(result.labels), certificate.levels[0].tolerated
    return [float((correct & (tolerated >= attackers)).mean()) for attackers in ATTACKERS]
