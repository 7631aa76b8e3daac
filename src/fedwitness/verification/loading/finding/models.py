"""Find each copy of the run's model in a file, whole or in part."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fedwitness.verification.loading.finding.lines import Effort
from fedwitness.verification.loading.finding.matrices import NEARLY_ALL, Matrices
from fedwitness.verification.loading.finding.names import Names, listed_in_order, namesakes
from fedwitness.verification.loading.finding.template import Template, is_matrix
from fedwitness.verification.loading.finding.vectors import Vectors
from fedwitness.verification.loading.finding.whole import Alike
from fedwitness.verification.loading.stored import Tensors

_MOST_TRIES = 8  # twice the copies that are kept, so that a few decoys do no harm
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|shadow|averaged?|teacher)(?![a-z])", re.IGNORECASE)


@dataclass
class Model:
    """One copy's tensors, under the template's plain names and still unread."""

    prefix: str  # what the file's names for them have in front
    tensors: Tensors
    sources: set[str]
    notes: list[str]


def find_models(
    template: Template, tensors: Tensors, alike: Alike, effort: Effort, has_adapters: bool
) -> Iterator[Model]:
    """The copies, the likeliest first. No two share a tensor. Beside adapters, the first may be empty."""
    free, named = dict(tensors), namesakes(template, tensors)
    left, half = listed_in_order(template, tensors) | named, len(template.floats) / 2

    def rank(prefix: str) -> tuple[bool, int, bool, int]:
        is_alike = any(other in alike.get(name, ()) for name, other in left[prefix].items())
        return is_alike, len(left[prefix]), not _AVERAGED.search(prefix), -len(prefix)

    for attempt in range(_MOST_TRIES):
        left = {p: kept for p, each in left.items() if (kept := {n: o for n, o in each.items() if o in free})}
        prefix = max(left, key=rank, default="")
        names = left.pop(prefix, {})
        is_named = len(names) > half
        # What another copy has under one of these names is not this one's, unless it is a part.
        copies = [each for each in left.values() if is_named and len(each) > half]
        others = ((name, other) for each in copies for name, other in each.items() if name in names)
        rivals = {o for n, o in others if free[o].size >= template.tensors[n].size} - set(names.values())
        own = {name: tensor for name, tensor in free.items() if name not in rivals}
        real = {name: tensor for name, tensor in own.items() if tensor.dtype.is_floating_point}
        matrices = Matrices(template, real, names, alike, effort)
        # After the first, only values or real names tell a model from an optimiser's moments.
        may_fit = not attempt or (is_named and prefix in named)
        fits = may_fit and _has_our_shapes(template, matrices.tensors(), names, real)
        if matrices.by_values or fits or (has_adapters and not attempt):
            yield (model := _completed(template, matrices, own, names, prefix))
            free = {name: tensor for name, tensor in free.items() if name not in model.sources}
        elif not is_named:
            return


def _has_our_shapes(template: Template, placed: Tensors, names: Names, real: Tensors) -> bool:
    """Whether, values apart, this is the run's architecture and no chance fit."""
    ours, in_file = template.matrices, sum(map(is_matrix, real.values()))
    if not ours:
        return any(tensor.size == each.size for tensor in real.values() for each in template.floats.values())
    same = sum(tensor.shape == ours[name].shape for name, tensor in placed.items())
    named = len(placed.keys() & names.keys())
    # A larger network has layers of every kind to spare.
    nearly_all = len(placed) >= NEARLY_ALL * max(len(ours), in_file - named)
    return 2 * same > len(ours) or same == named == in_file > 1 or nearly_all


def _completed(template: Template, matrices: Matrices, free: Tensors, names: Names, prefix: str) -> Model:
    """The model with its vectors, and with each tied tensor under all its names."""
    tensors, sources, notes = matrices.tensors(), matrices.sources, matrices.notes()
    vectors = Vectors(template, matrices, free, names)
    tensors, sources, notes = tensors | vectors.tensors, sources | vectors.sources, notes + vectors.notes
    twins = {name: template.twin(name, tensors) for name in template.floats if name not in tensors}
    if tied := {name: tensors[twin] for name, twin in twins.items() if twin}:
        notes.append("restored tied weights that were stored once")
    return Model(prefix * all(name.startswith(prefix) for name in sources), tensors | tied, sources, notes)
