"""The score that accuses, and the number of tests that it pays for."""

import math

from fedwitness.evidence.run_record import RunRecord

DEFAULT_ERROR_BOUND = 1e-6
# Each way in which a search reads a suspect is a further test of every copy, and must be counted here.
PLAIN_READINGS, BLEND_READINGS = 2, 2
# Text is looked at when the tokens read pass one of these marks, and where it ends. The marks are the same
# whatever the budget, so a trace that is resumed or repeated makes the same tests again, and no new ones.
TEXT_MARKS = tuple(round(1000 * 1.25**step) for step in range(25))
MOST_TOKENS = 250_000
TEXT_ENDS = 7  # so many further lengths are paid for, as when a budget is raised or a transcript added to


def threshold(tests: int, error_bound: float) -> float:
    """The score that chance reaches in any of `tests` tests with a probability of at most `error_bound`."""
    return math.sqrt(2 * (math.log(tests) - math.log(error_bound)))


def views_of(layers: int) -> int:
    """Count the tests of one copy: each layer alone, since the others may be replaced, and all together."""
    return layers + (layers > 1)


def tests_of(evidence: RunRecord) -> int:
    """Count all the tests that a search of one suspect's weights could make."""
    readings = PLAIN_READINGS + BLEND_READINGS * is_blended(evidence)
    return len(evidence.copies) * views_of(len(evidence.marked_layout.carriers)) * readings


def text_tests_of(evidence: RunRecord) -> int:
    """Count all the tests that a search of one text could make: of all layers together, at each look."""
    return len(evidence.copies) * (len(TEXT_MARKS) + TEXT_ENDS)


def is_blended(evidence: RunRecord) -> bool:
    """Whether a `Blend` may read the run. A measured allowance knows only the plain readings."""
    return evidence.start.bounds.covers and not evidence.marked_layout.adapters
