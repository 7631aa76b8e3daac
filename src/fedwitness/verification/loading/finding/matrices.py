"""Place one copy's matrices: by their values, whole or else in pieces, and by a guess where that fails."""

import math
from collections import Counter

from fedwitness.phrases import listed
from fedwitness.verification.loading.finding.guessing import Axes, fitting, guesses, likeliest
from fedwitness.verification.loading.finding.lines import Effort
from fedwitness.verification.loading.finding.names import Names
from fedwitness.verification.loading.finding.pieces import Pieces, PieceSearch, joined
from fedwitness.verification.loading.finding.template import Template, is_matrix, known_values
from fedwitness.verification.loading.finding.views import Turn, paired_axes, with_last
from fedwitness.verification.loading.finding.whole import Alike
from fedwitness.verification.loading.stored import Tensors

NEARLY_ALL = 0.75  # of a model: a new head or stem leaves more, and unrelated networks share less
# Guessing takes quadratic time. This leaves room for a mask and a scale beside each tensor, and a new head.
_GUESSED_PER_TENSOR, _GUESSED_BESIDES = 4, 64
_WIDEST = 4  # times our values: a layer with twice the units on both sides. A larger tensor holds others too.


class Matrices:
    """Where the run's matrices lie among the real tensors `free`, whose `names` may be ours."""

    def __init__(self, template: Template, free: Tensors, names: Names, alike: Alike, effort: Effort) -> None:
        self._is_named = len(names) >= NEARLY_ALL * len(template.floats)  # and so by no coincidence
        if self._is_named:
            free = _without_rivals(free, names, alike)
        self._template, self._ours, self._free, self._names = template, template.matrices, free, names
        self._alike = {name: {o: each for o, each in alike[name].items() if o in free} for name in alike}
        self.whole: dict[str, tuple[str, Turn]] = {}
        self.pieces: dict[str, Pieces] = {}
        self._is_shuffled = False  # whether a leaker is known to have moved units
        self._find_whole()
        self._find_pieces(effort)
        self.by_values = {*self.whole, *self.pieces}
        self._guess()
        self._leave_units()

    @property
    def sources(self) -> set[str]:
        """The file's tensors that were taken."""
        whole = {other for other, _ in self.whole.values()}
        return whole | {piece.name for each in self.pieces.values() for piece in each.parts}

    def tensors(self) -> Tensors:
        """The matrices in our layout, still unread."""
        whole = {name: turn.later(self._free[other]) for name, (other, turn) in self.whole.items()}
        return whole | joined(self.pieces, self._ours, self._free)

    def notes(self) -> list[str]:
        """What was undone."""
        renamed = [name for name, (other, _) in self.whole.items() if self._names.get(name) != other]
        kinds = {
            "found under other names": [name for name in renamed if name in self.by_values],
            "found with their axes in another order": [
                name for name, (other, turn) in self.whole.items() if turn.moves(self._free[other].shape)
            ],
            "found fused with others, in parts or in another order": list(self.pieces),
            "placed by their shapes, spread and order": [
                name for name in renamed if name not in self.by_values
            ],
        }
        own = self._template.own_names
        return [f"{kind}: {listed(map(own.__getitem__, each), 4)}" for kind, each in kinds.items() if each]

    def _left(self) -> tuple[Tensors, Tensors]:
        """Our matrices that are still to be placed, and the file's tensors that are still free."""
        ours = {n: t for n, t in self._ours.items() if n not in self.whole and n not in self.pieces}
        taken = self.sources
        return ours, {name: tensor for name, tensor in self._free.items() if name not in taken}

    def _find_whole(self) -> None:
        correlations = {n: {o: each.correlation for o, each in self._alike[n].items()} for n in self._alike}
        places = {name: at for at, name in enumerate(self._free)}
        for name, other in likeliest(correlations, places, self._names).items():
            if (found := self._alike[name][other]).is_even:
                self.whole[name] = other, found.turn

    def _find_pieces(self, effort: Effort) -> None:
        ours, theirs = self._left()
        search = PieceSearch(theirs, effort)
        for name, matrix in ours.items():
            other = self._names.get(name)
            within = other if other in theirs and theirs[other].size == matrix.size else None
            if found := search.find(matrix, within):
                self.pieces[name] = found
                if found.parts[0].turn.shape[1] != found.turn.shape[1]:  # its lines have another length
                    whole, self._is_shuffled = self._as_whole(name), True
                    self.whole |= {name: whole} if whole else {}
                    del self.pieces[name]
        search.untangle()

    def _guess(self) -> None:
        ours, theirs = self._left()
        found = [*self.whole.items(), *((name, w) for name in self.pieces if (w := self._as_whole(name)))]
        usual: Axes = Counter(filter(None, (self._axes(name, *whole) for name, whole in found)))
        placed: Names = {}
        if self._is_named:
            named = ((name, other) for name in ours if (other := self._names.get(name)) in theirs)
            placed = {name: other for name, other in named if fitting(ours[name], theirs[other], usual)}
        rest = {
            n: t for n, t in ours.items() if n not in placed and not self._template.twin(n, self.by_values)
        }
        spare = {name: t for name, t in theirs.items() if is_matrix(t) and name not in placed.values()}
        if len(spare) <= _GUESSED_PER_TENSOR * len(self._template.tensors) + _GUESSED_BESIDES:
            has_moved = self._is_shuffled or any(each.has_moved for each in self.pieces.values())
            placed |= guesses(rest, spare, self._names, self._alike, usual, has_moved or not self.by_values)
        # The layers that fit in only one way come first, and show how a square one is turned.
        for name in sorted(placed, key=lambda name: len(set(ours[name].shape)) < ours[name].ndim):
            likeness = self._alike[name].get(placed[name])
            if turn := likeness.turn if likeness else fitting(ours[name], theirs[placed[name]], usual):
                self.whole[name] = placed[name], turn
                usual.update(filter(None, [self._axes(name, placed[name], turn)]))

    def _axes(self, name: str, other: str, turn: Turn) -> tuple[int, ...] | None:
        """The file's axis for each of the matrix's, if the turn shows that beyond doubt."""
        shape, theirs = self._ours[name].shape, self._free[other].shape
        return paired_axes(with_last(shape, ()), shape, turn, theirs) if shape.count(1) < 2 else None

    def _as_whole(self, name: str) -> tuple[str, Turn] | None:
        """If the pieces are of one tensor: that, and the turn that gives it our axes but moves no unit."""
        (own, (piece, *others)), shape = self.pieces[name], self._ours[name].shape
        theirs = self._free[piece.name].shape
        if others or piece.turn.mirrored or piece.turn.crop or math.prod(theirs) > _WIDEST * math.prod(shape):
            return None
        axes = paired_axes(own, shape, piece.turn, theirs) or ()
        turned = tuple(theirs[axis] for axis in axes)
        return (piece.name, Turn(axes, turned)) if axes and turned[2:] == shape[2:] else None

    def _leave_units(self) -> None:
        """Leave units where a leaker put them, and undo only what a converter did.

        The alignment follows units from layer to layer. And with some put back, the function would change.
        """
        users = Counter(piece.name for each in self.pieces.values() for piece in each.parts)
        alone = {
            name: whole for name in self.pieces if (whole := self._as_whole(name)) and users[whole[0]] == 1
        }
        guessed = (known_values(self._ours[name]) is not None for name in self.whole.keys() - self.by_values)
        is_shuffled = alone and (
            self._is_shuffled or not all(self.pieces[name].is_regular for name in alone) or any(guessed)
        )
        for name, whole in alone.items():
            found = self.pieces[name]
            if found.is_in_place or (is_shuffled and not found.is_strided):
                self.whole[name] = whole
                del self.pieces[name]


def _without_rivals(free: Tensors, names: Names, alike: Alike) -> Tensors:
    """Leave to another copy the tensors that could only displace a namesake.

    Or a leaker could shuffle its copy, and put the public model's weights beside it.
    """
    known = {other for each in alike.values() for other in each}
    is_held = {
        name: (own := names.get(name)) in free and (own in each or own not in known)
        for name, each in alike.items()
    }
    needed = {other for name, each in alike.items() if not is_held[name] for other in each} | {
        *names.values()
    }
    whole = {other for each in alike.values() for other, likeness in each.items() if likeness.is_even}
    return {name: tensor for name, tensor in free.items() if name in needed or name not in whole}
