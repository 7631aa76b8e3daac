"""Whether a run's outputs are class scores, which bear more noise than a regression's values do."""

from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State, norm

FACT = "softmax"
# Weight decay leaves about a third of this. Outputs that are fitted apart from each other leave about 1.
MOST_SUM = 0.03


def holds_class_scores(run: Evidence) -> bool | None:
    """None while that is only inferred from shapes, and no round has shown it either way."""
    if not run.interface.unconfirmed:
        return bool(run.interface.classes)
    return next((each.facts[FACT] is True for each in run.checkpoints if FACT in each.facts), None)


def shows_softmax(run: Evidence, step: State) -> bool:
    """Whether the head's step sums to zero over its outputs, as under cross-entropy and SGD it must."""
    layout = run.marked_layout
    if (change := step.get(layout.weight(layout.head))) is None:
        return False
    rows = layout.upright(layout.head, change)
    return norm([rows.sum(0)]) < MOST_SUM * norm([rows])
