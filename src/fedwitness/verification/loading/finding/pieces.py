"""Matrices that a file holds in pieces, within larger tensors, or with their rows in another order."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.verification.loading.finding.guessing import likeliest
from fedwitness.verification.loading.finding.lines import COMPARED, SAMPLE_COST, Effort, match_lines
from fedwitness.verification.loading.finding.template import known_values
from fedwitness.verification.loading.finding.views import (
    Turn,
    crops,
    levelled_lines,
    readable,
    spread,
    turns,
    with_last,
)
from fedwitness.verification.loading.stored import Stored, Tensors

_SHORTEST_LINE = 4  # values; shorter ones are too many, and tell nothing
_MOST_STEPS = 4  # different ones from line to line: four gates in another order have that many
_CLEAR = 0.7  # a mean cosine: lines with two gates of four in place have 0.5, so other ways are tried too
_ROWS_OF_A_PLACE = 128  # that tell clones apart
_ORDERS_TRIED = 3  # a layer reads the residual stream, or the units of one of the last two layers

Views = Callable[[tuple[int, ...], tuple[int, ...]], list[Turn]]


class Piece(NamedTuple):
    """Some lines of one of the file's tensors, and the rows that they are."""

    name: str
    turn: Turn
    lines: Tensor
    rows: Tensor

    def of(self, tensor: Tensor) -> Tensor:
        """Those lines of the tensor."""
        return self.turn.of(tensor)[self.lines]


class Pieces(NamedTuple):
    """All the pieces of a matrix."""

    turn: Turn  # makes the matrix into the rows that were looked up
    parts: list[Piece]

    @property
    def is_regular(self) -> bool:
        """Whether the lines are in an order that a converter would give them, and no leaker's shuffle."""
        steps = self.parts[0].lines.diff()
        return len(steps.unique()) <= max(1, min(_MOST_STEPS, len(steps) // _MOST_STEPS))

    @property
    def is_strided(self) -> bool:
        """Whether neighbouring rows lie a fixed way apart, as only a converter would put them."""
        steps = self.parts[0].lines.diff()
        return self.is_regular and len(steps) > _MOST_STEPS and bool(steps.mode().values != 1)

    @property
    def is_in_place(self) -> bool:
        """Whether the first piece is all of its tensor, with every line where we have it."""
        first = self.parts[0]
        return first.turn.shape == self.turn.shape and torch.equal(first.lines, first.rows)

    @property
    def has_moved(self) -> bool:
        """Whether the pieces are one tensor whose units were shuffled, added or removed."""
        return len(self.parts) == 1 and (not self.is_regular or self.parts[0].turn.shape != self.turn.shape)


class _Option(NamedTuple):
    """One way to find a matrix, with the samples that were compared."""

    mean: float  # of the rows' cosines
    found: Pieces
    ours: Tensor
    pool: Tensor
    source: Tensor  # for each row, its line in the pool


class PieceSearch:
    """Looks up the rows, or else the columns, of the run's matrices among the lines of some tensors."""

    def __init__(self, tensors: Tensors, effort: Effort) -> None:
        self._tensors, self._effort = tensors, effort
        self._shapes = {tensor.shape for tensor in tensors.values()}
        self._pool = cache(self._lines_of)
        # For the pieces that could stand for one another: the list that holds each, where, and both samples.
        self._places: dict[Hashable, list[tuple[list[Piece], int, Tensor, Tensor]]] = defaultdict(list)
        self._orders: dict[int, list[Tensor]] = defaultdict(list)  # of shuffled units, by their number

    def find(self, matrix: Stored, within: str | None) -> Pieces | None:
        """The matrix's pieces, in the one tensor `within` or else in any."""
        best = None
        for option in self._options(matrix, within):
            best = option if best is None or option.mean > best.mean else best
            if best.mean > _CLEAR:
                break
        if best is None:
            return None
        for at, (_, turn, _, rows) in enumerate(best.found.parts):
            some = rows[spread(len(rows), _ROWS_OF_A_PLACE)]
            place = best.found.parts, at, best.ours[some].flatten(), best.pool[best.source[some]].flatten()
            self._places[best.found.turn, turn.shape[1], hash(rows.numpy().tobytes())].append(place)
        if best.mean > _CLEAR:  # or its clones would take the same lines
            best.pool[best.source[(best.source >= 0) & best.ours.any(1)]] = 0
        return self._noted(best.found)

    def untangle(self) -> None:
        """Share out the pieces anew. Found one at a time, clones may have taken each other's."""
        order = {name: at for at, name in enumerate(self._tensors)}
        for places in self._places.values():
            lists, ats, ours, theirs = zip(*places, strict=True)
            pieces = [parts[at] for parts, at in zip(lists, ats, strict=True)]
            starts = {str(n): (order[each.name] << 32) + int(each.lines[0]) for n, each in enumerate(pieces)}
            table = (normalize(torch.stack(ours)) @ normalize(torch.stack(theirs)).T).abs().tolist()
            options = {
                str(own): {str(n): each for n, each in enumerate(row) if each >= row[own] / 2}
                for own, row in enumerate(table)
            }
            for own, other in likeliest(options, starts, {}).items():
                lists[int(own)][ats[int(own)]] = pieces[int(other)]

    def _options(self, matrix: Stored, within: str | None) -> Iterator[_Option]:
        kinds: list[Views] = [turns] if within else [turns, crops]
        for views_of, (turn, own) in product(kinds, _ways(matrix.shape)):
            # A layer whose inputs were shuffled has no whole lines, but the layer before shows their order.
            orders = [] if within or views_of is crops else self._orders[own[0]][::-1][:_ORDERS_TRIED]
            for order in (torch.arange(own[0]), *orders):
                line, run = (len(order), *own[1:]), turn.shape[1] // own[0]
                if self._effort.left < 0 or not any(views_of(shape, line) for shape in self._shapes):
                    continue
                if (values := known_values(matrix)) is None:
                    return
                columns = (order[:, None] * run + torch.arange(run)).flatten()
                known = (rows := turn.of(values)).any(0)[columns].nonzero()
                span = range(int(known[0]), int(known[-1]) + 1) if len(known) else range(1)
                views, pool = (self._lines_of if within else self._pool)(within, views_of, line, span)
                ours = levelled_lines(rows[:, columns[_places(span)]])
                sizes = torch.tensor([each.shape[0] for _, each in views])
                if views and (match := match_lines(ours, pool, sizes, self._effort)):
                    found = Pieces(turn, _split(match[0], views))
                    # Layers side by side are whole. Two models from one seed share only loose ends.
                    if views_of is turns or (match[1] > _CLEAR and len(found.parts[0].rows) == len(rows)):
                        yield _Option(match[1], found, ours, pool, match[0])

    def _noted(self, found: Pieces) -> Pieces:
        """Keep the order of a layer's units, if a leaker changed it, as our unit for each of the file's."""
        (_, turn, lines, rows), count = found.parts[0], found.turn.shape[0]
        is_fused = turn.shape[0] % count == 0 and int(lines.min()) // count == int(lines.max()) // count
        if found.has_moved and not (is_fused and found.is_regular):
            width = count if is_fused else turn.shape[0]
            order = (torch.arange(width) % count).index_put((lines % width,), rows)
            if not any(len(e) == width and (order == e).float().mean() > 0.5 for e in self._orders[count]):
                self._orders[count].append(order)
        return found

    def _lines_of(
        self, within: str | None, views_of: Views, line: tuple[int, ...], columns: range
    ) -> tuple[list[tuple[str, Turn]], Tensor]:
        """Each way to see the tensors as such lines, and a sample of all those lines."""
        views, samples = [], [torch.zeros(0, len(places := _places(columns)))]
        for name in [within] if within else self._tensors:
            ways = views_of(self._tensors[name].shape, line)
            # A line's sample is held until the search ends, so it counts for far more than one cosine.
            cost = sum(SAMPLE_COST + 2 * COMPARED * turn.shape[0] for turn in ways)
            if ways and self._effort.allows(cost) and (values := readable(self._tensors[name])) is not None:
                views += [(name, turn) for turn in ways]
                samples += [levelled_lines(turn.of(values)[:, places]) for turn in ways]
        return views, torch.cat(samples)


def _places(columns: range) -> Tensor:
    return columns.start + spread(len(columns), COMPARED)


def _ways(shape: tuple[int, ...]) -> Iterator[tuple[Turn, tuple[int, ...]]]:
    """The turns that may leave lines whole, with a line's shape: rows, columns, then single axes."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    lasts = [tuple(a for a in range(long[0], len(shape)) if a != axis) for axis in long[:2]]
    for last in lasts + [(axis,) for axis in reversed(long)] * (len(long) > 2):
        if (turn := with_last(shape, last)).shape[1] >= _SHORTEST_LINE:
            yield turn, tuple(shape[axis] for axis in last)


def _split(source: Tensor, views: list[tuple[str, Turn]]) -> list[Piece]:
    """The pieces, with each tensor seen in one way only: a symmetric filter also fits when it is turned."""
    ends = torch.tensor([turn.shape[0] for _, turn in views]).cumsum(0)
    blocks = torch.bucketize(source, ends, right=True).masked_fill(source < 0, -1)
    pieces = []
    for block in blocks[source >= 0].unique().tolist():
        (name, turn), rows = views[block], (blocks == block).nonzero()[:, 0]
        pieces.append(Piece(name, turn, source[rows] - ends[block] + turn.shape[0], rows))
    return list({piece.name: piece for piece in sorted(pieces, key=lambda piece: len(piece.rows))}.values())


def joined(found: Mapping[str, Pieces], ours: Tensors, theirs: Tensors) -> Tensors:
    """The tensors that the pieces make, still unread. Rows that the file lacks are zeros, as if pruned."""
    users: dict[str, dict[int, Piece]] = defaultdict(dict)
    for piece in (piece for each in found.values() for piece in each.parts):
        users[piece.name][id(piece)] = piece

    @cache  # or a tensor that stacks all the layers would be read once for each
    def cut_up(name: str) -> dict[int, Tensor]:
        values = theirs[name].values()
        return {key: piece.of(values) for key, piece in users[name].items()}

    def read(name: str) -> Tensor:
        turn, parts = found[name]
        cuts = [
            cut_up(piece.name)[id(piece)]
            if len(users[piece.name]) > 1
            else piece.of(theirs[piece.name].values())
            for piece in parts
        ]
        rows = cuts[0].new_zeros(turn.shape)
        for piece, cut in zip(parts, cuts, strict=True):
            rows[piece.rows] = cut.to(rows.dtype)
        return turn.back(rows, ours[name].shape)

    return {
        n: Stored(ours[n].shape, theirs[each.parts[0].name].dtype, partial(read, n))
        for n, each in found.items()
    }
