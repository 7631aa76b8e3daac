"""DataLens's Table 1, with its own networks. Only the smoke size is quick without a GPU."""

from fedwitness.privacy.synthesis import DataLensRecipe
from fedwitness_benchmarks import synthetic
from fedwitness_benchmarks.harness import Bench

SMOKE = DataLensRecipe(steps=1, first_teacher_steps=1, teacher_width=2, generator_channels=4)


def run(bench: Bench) -> None:
    # No size lies between: with few enough teachers for a CPU, the noise drowns their votes.
    synthetic.compare(bench, synthetic.names(bench), SMOKE if bench.size == "smoke" else DataLensRecipe())
