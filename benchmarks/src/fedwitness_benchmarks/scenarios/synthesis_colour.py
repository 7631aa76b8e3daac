"""The default method of `synthesize` on colour images, which it was not tuned on."""

from fedwitness_benchmarks import synthetic
from fedwitness_benchmarks.harness import Bench


def run(bench: Bench) -> None:
    synthetic.compare(bench, ("sample",) if bench.size == "smoke" else ("cifar10", "svhn", "mnist_m"))
