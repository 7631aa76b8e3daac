"""Whether a suspect descends from a run at all, from its labels on the run's common triggers."""

import math

from scipy.stats import binom


def ownership_log10_p(hits: int, asked: int, classes: int, tests: int) -> float:
    """The chance that an unrelated model gets `hits` secret labels right, rounded against the claim.

    Each label was drawn evenly from the key, so such a model gets it with a chance of exactly 1 / classes,
    whatever it answers. `tests` such claims are paid for.
    """
    exact = float(binom.logsf(hits - 1, asked, 1 / classes)) / math.log(10) + math.log10(tests)
    return min(0.0, math.ceil(exact * 1000) / 1000)
