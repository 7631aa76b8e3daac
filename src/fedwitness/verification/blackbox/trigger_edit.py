"""Finding the triggers' edit in a suspect's answers.

That edit moves the answers several times as far as the code does, and a fit would spend itself on it. It can
be worked out for each client without any code, so a stand-in may start from the one that fits best.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedwitness.data.labels import spread
from fedwitness.tensors import State

FIRST_QUERIES = 8
NARROWING = 4  # each heat keeps one edit in so many, and takes so many times the queries

Edit = Callable[[], State]  # gives the tensors that it changes
Misfit = Callable[[State, np.ndarray], float]  # of those, on the queries at some positions


def likeliest(edits: Sequence[Edit], misfit: Misfit, queries: int) -> State:
    """The edit that explains the answers best, or an empty one if they are better explained without."""
    count = FIRST_QUERIES
    while len(edits) > 1:
        some = spread(queries, count)
        losses = {edit: misfit(edit(), some) for edit in edits}
        edits = sorted(edits, key=losses.__getitem__)[: math.ceil(len(edits) / NARROWING)]
        count *= NARROWING
    return min({}, *(edit() for edit in edits), key=lambda each: misfit(each, np.arange(queries)))
