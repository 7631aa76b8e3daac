"""How large a bundle may be: what it may give away, and what a checker must be able to compute."""

import math
from collections import Counter
from collections.abc import Iterable

from fedwitness.evidence.bundle import Bundle
from fedwitness.evidence.patches import Excerpt
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State

# Of any one unmarked model, and of the frozen weights. With less, a small table model's smallest patch would
# not fit.
MOST_SHARE = 0.2
MOST_CODE_VALUES = 1 << 27  # in the rows of one model's patches: ten times what a trace usually reads
MOST_LEVELS = 64  # of patches in a layer, since each is half of the one before


def values_in(excerpt: Excerpt) -> Counter[str]:
    """The number of unmarked weights that the excerpt shows of each layer."""
    return Counter(
        {
            layer: patch.values.numel() + (0 if patch.down is None else patch.down.numel())
            for layer, patch in excerpt.patches.items()
        }
    )


def values_of(state: State) -> int:
    """The number of values in all the tensors."""
    return sum(tensor.numel() for tensor in state.values())


def shows_too_much(bundles: Iterable[Bundle]) -> bool:
    """Whether these bundles of one run, pooled by those whom they accuse, show more than `MOST_SHARE`."""
    models, frozen = dict[int, Counter[str]](), State()
    for bundle in bundles:
        frozen |= bundle.frozen
        for number, excerpt in bundle.excerpts.items():
            # A layer's patches are nested, so its largest holds the others.
            models[number] = models.get(number, Counter()) | values_in(excerpt)
        most, most_frozen = (
            MOST_SHARE * values_of(s) for s in (bundle.evidence.blank, bundle.evidence.blank_base)
        )
        if values_of(frozen) > most_frozen or any(each.total() > most for each in models.values()):
            return True
    return False


def is_readable(evidence: Evidence, excerpt: Excerpt) -> bool:
    """Whether the excerpt's parts have sizes that the run's patches could have. No value is read."""
    shapes, layout, codes = evidence.carrier_shapes, evidence.marked_layout, 0
    most_rows = max(evidence.recipe.patches.most_rows, evidence.recipe.patches.fewest_rows)
    for layer, patch in excerpt.patches.items():
        shape, size = shapes[layer], patch.values.shape
        few_rows = size[0] <= most_rows or layout.kind(layer).read_whole
        if not (few_rows and size[1] <= shape[1] and size[2:] == shape[2:]) or patch.place.shape != (2,):
            return False
        codes += size[0] * math.prod(shape[1:]) + (0 if patch.down is None else patch.down.numel())
    return codes <= MOST_CODE_VALUES and len(excerpt.digests) <= MOST_LEVELS * len(shapes)
