"""The default method of `synthesize`: train a classifier on its images, and test it on real ones."""

from fedwitness_benchmarks import synthetic
from fedwitness_benchmarks.harness import Bench


def run(bench: Bench) -> None:
    synthetic.compare(bench, synthetic.names(bench))
