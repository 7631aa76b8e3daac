"""Which of a suspect's units is which of the reference's, from the weights alone and without any code.

A leaker can permute, rescale, split, add and remove units without changing what the model computes. No
graph is needed to undo that: a layer's columns are the units of some earlier layer, so each is tried.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.verification.loading.finding.views import spread

WEIGHTS_IN_PLACE = 256  # of each unit: enough to tell whether it has moved
COMPARED_WEIGHTS = 1024  # of each unit: plenty to tell units apart
MIN_COLUMN_WEIGHTS = 24  # shorter columns match anything
# Matching costs the cube of the units. More than these, as in a vocabulary, are taken to be in order.
MAX_MATCHED_ROWS, MAX_MATCHED_COLUMNS = 16_384, 4096
MOST_OPTIONS = 12  # earlier layers tried as a layer's inputs: more than a transformer block has
TWIN_COSINE = 0.95  # a split unit's twin is its copy, give or take later training
# Distinct units are far less alike than this, and one rounded to three bits is more like itself.
OWN_COSINE, STRAY_SHARE = 0.8, 0.01
PERFECT = 0.97  # no other arrangement could do noticeably better
CERTAIN, DOUBTFUL = 0.6, 0.02  # of the way from a chance match to a perfect one


def _none() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Match:
    """Which of the suspect's units stands for each of the reference's, along one axis."""

    source: Tensor  # for each unit of the reference, the suspect's unit, or -1
    width: int  # the number of the suspect's units
    factors: Tensor | None = None  # for each unit of the reference
    twins: Tensor = field(default_factory=_none)  # further units that repeat a matched one
    originals: Tensor = field(default_factory=_none)
    ratios: Tensor = field(default_factory=torch.Tensor)

    @classmethod
    def in_order(cls, units: int, width: int) -> "Match":
        """The match that leaves every unit where it is."""
        source = torch.arange(units)
        return cls(source.masked_fill(source >= width, -1), width)

    def take(self, values: Tensor, axis: int) -> Tensor:
        """`values` in the reference's order along `axis`, with zeros for missing units."""
        factors = (self.source >= 0) * (1.0 if self.factors is None else self.factors)
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        return values.index_select(axis, self.source.clamp(min=0)) * factors.view(shape)

    def columns_of(self, blocks: Tensor) -> Tensor:
        """The blocks' columns in the reference's order, with split units joined again."""
        if len(self.twins):
            blocks = blocks.index_add(1, self.originals, blocks[:, self.twins] * self.ratios[:, None])
        return self.take(blocks, 1)


@dataclass(frozen=True, eq=False)
class LayerAlignment:
    """How one layer's rows and columns match the reference's."""

    rows: Match
    columns: Match
    likeness: float  # 0 for a chance match, 1 for equal weights
    row_length: int = 0  # in the reference
    is_plain: bool = False  # every unit is clearly where it was

    def apply(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """The suspect's weight as (rows, columns, weights of each), in the reference's order."""
        if self.is_plain:
            return _blocks(weight, self.columns.width)[rows]
        chosen = replace(self.rows, source=self.rows.source[rows])
        return self.columns.columns_of(chosen.take(_blocks(weight, self.columns.width), 0))


def align(
    suspect: Mapping[str, Tensor], reference: Mapping[str, Tensor], layers: Sequence[str]
) -> dict[str, LayerAlignment]:
    """The alignment of each layer that `aligned` gives."""
    return {layer: found for layer, found, _ in aligned(suspect, reference, layers)}


def aligned(
    suspect: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    layers: Sequence[str],
    tables: Collection[str] = (),
    vectors_after: Callable[[str, int], list[Tensor]] = lambda layer, units: [],
) -> Iterator[tuple[str, LayerAlignment, Tensor]]:
    """Match the layers' units. Both models give a row for each unit, or in `tables` for each token.

    `layers` are in the order in which they run. One that is missing or cannot fit is left out. Each comes
    with the suspect's weight, so that a large one is read only once.
    """
    earlier: list[Match] = []
    before = torch.Size()
    for position, layer in enumerate(layers):
        ours = reference[layer]
        flattens, channels, before = len(before) > 2 and ours.ndim == 2, before[:1], ours.shape
        if layer not in suspect:
            continue
        theirs, units = (weight := suspect[layer]), ours.shape[1]
        if ours.shape[2:] != theirs.shape[2:] or ours.ndim != theirs.ndim or not theirs.numel():
            continue
        if flattens and units % channels[0] == 0:
            units = channels[0]  # a flattened map: each channel is a run of columns
        width, rest = divmod(theirs.shape[1] * units, ours.shape[1])
        if rest or not width:
            continue
        theirs, ours = _blocks(theirs, width), _blocks(ours, units)
        in_order = Match.in_order(len(ours), len(theirs)), Match.in_order(units, width)
        if likeness := _likeness_in_place(theirs, ours):
            yield layer, LayerAlignment(*in_order, likeness, ours[0].numel(), is_plain=True), weight
            continue
        theirs, ours = _tamed(theirs), ours.float()
        if layer in tables or max(len(ours), len(theirs)) > MAX_MATCHED_ROWS:
            found = _by_rows(theirs, ours, *in_order)
            earlier.append(found.columns)
        else:
            found = _align_layer(theirs, ours, earlier, columns_can_move=position > 0)
            if found.likeness > CERTAIN:  # a residual stream's channels, or a recurrent state, are read again
                earlier.append(found.columns)
            earlier.extend(_as_columns(found, theirs, ours, partial(vectors_after, layer, len(theirs))))
        yield layer, replace(found, row_length=ours[0].numel()), weight


def balanced(blocks: Tensor) -> Tensor:
    """Rows and columns brought to equal norms, which undoes any rescaling of units."""
    for _ in range(4):
        blocks = normalize(normalize(blocks, dim=(1, 2), eps=1e-30), dim=(0, 2), eps=1e-30)  # type: ignore[arg-type]
    return blocks


def _tamed(weight: Tensor) -> Tensor:
    return weight.float() / weight.abs().max().clamp(min=1e-30) if weight.numel() else weight


def _blocks(weight: Tensor, columns: int) -> Tensor:
    return weight.reshape(len(weight), columns, -1)


def _likeness_in_place(theirs: Tensor, ours: Tensor) -> float:
    """The likeness with no unit moved, or 0 unless nearly every row and column is clearly its own."""
    if theirs.shape != ours.shape:
        return 0.0
    # Every unit is tried, but on only some of its weights.
    for axis, over in (0, (0, 2)), (1, (1, 2)):
        some = spread(ours.shape[axis], WEIGHTS_IN_PLACE)
        first, second = _tamed(theirs.index_select(axis, some)), ours.index_select(axis, some).float()
        sizes = first.square().sum(over).sqrt() * second.square().sum(over).sqrt()
        cosines = ((first * second).sum(over) / sizes)[sizes > 0]
        if not len(cosines) or (cosines < OWN_COSINE).float().mean() > STRAY_SHARE:
            return 0.0
    return _beyond_chance(float(cosines.mean()), ours[0].numel(), len(ours))


def _by_rows(theirs: Tensor, ours: Tensor, rows: Match, columns: Match) -> LayerAlignment:
    """The columns' match, where that of the rows is known."""
    if theirs.shape[1] > MAX_MATCHED_COLUMNS:
        return LayerAlignment(rows, columns, 0.0)
    stride = len(ours) // COMPARED_WEIGHTS | 1
    some = replace(rows, source=rows.source[::stride], factors=None)
    theirs, ours = balanced(some.take(theirs, 0)), balanced(ours[::stride])
    matched, likeness = _match(theirs.transpose(0, 1), ours.transpose(0, 1), columns)
    if likeness < DOUBTFUL or torch.equal(matched.source, columns.source):
        return LayerAlignment(rows, columns, likeness)
    return LayerAlignment(rows, matched, likeness)


def matched_columns(theirs: Tensor, ours: Tensor, current: Match) -> Match:
    """Where some of a layer's columns lie among all of the suspect's, in rows that are already matched."""
    theirs, ours = balanced(theirs), balanced(ours)
    columns, _ = _match(theirs.transpose(0, 1), ours.transpose(0, 1), current)
    return replace(columns, factors=_signs(columns.take(theirs, 1), ours, (0, 2)))


def _fitting(earlier: list[Match], units: int, width: int) -> Iterator[Match]:
    """The distinct ways in which that many units may be ordered, the likeliest first."""
    seen = [Match.in_order(units, width)]
    yield seen[0]
    for match in reversed(earlier):
        if (len(match.source), match.width) == (units, width) and not any(
            _same(match, each) for each in seen
        ):
            seen.append(match)
            yield match


def _joined(earlier: list[Match], units: int, width: int) -> Iterator[Match]:
    """The latest narrower units before or after others, as behind a skip connection or a two-way recurrence.

    Half of the columns are a foothold.
    """
    narrower = (each.source for each in reversed(earlier) if len(each.source) == each.width < units == width)
    for part in islice(narrower, 1):
        others = torch.arange(units - len(part))
        yield Match(torch.cat([part, others + len(part)]), width)
        yield Match(torch.cat([others, part + len(others)]), width)


def _align_layer(
    theirs: Tensor, ours: Tensor, earlier: list[Match], columns_can_move: bool
) -> LayerAlignment:
    ours = balanced(ours)
    rows, widths = Match.in_order(len(ours), len(theirs)), (ours.shape[1], theirs.shape[1])

    def with_columns(columns: Match, rows: Match) -> LayerAlignment:
        matched, likeness = _match(balanced(columns.columns_of(theirs)), ours, rows)
        return LayerAlignment(matched, columns, likeness)

    tried: list[LayerAlignment] = []
    for columns in islice(_fitting(earlier, *widths), MOST_OPTIONS):
        tried.append(with_columns(columns, rows))
        if tried[-1].likeness > PERFECT and widths[0] == widths[1]:
            break
    plain = tried[0].columns
    if columns_can_move and max(each.likeness for each in tried) < CERTAIN:
        tried += [with_columns(columns, rows) for columns in _joined(earlier, *widths)]
        # Attention's output, and a recurrent weight, read units that no earlier row shows. But their own
        # rows are an earlier layer's. Short columns match by chance, so only a clear result counts.
        for known in islice(_fitting(earlier, len(ours), len(theirs)), MOST_OPTIONS):
            if (found := _by_rows(theirs, ours, known, plain)).likeness > CERTAIN:
                tried.append(with_columns(found.columns, found.rows))
                break
    best = max(tried, key=lambda each: each.likeness)
    if best.likeness < DOUBTFUL:  # a match by chance would scramble a layer that was never reordered
        return LayerAlignment(rows, plain, best.likeness)
    # The earlier layer's units may have been too short to match well; these columns can do better.
    long_enough = len(ours) * ours.shape[2] >= MIN_COLUMN_WEIGHTS
    if (
        columns_can_move
        and long_enough
        and theirs.shape[1] <= MAX_MATCHED_COLUMNS
        and not len(best.columns.twins)
    ):
        for _ in range(3):
            ordered = balanced(best.rows.take(theirs, 0))
            ordered = ordered * (best.columns.columns_of(ordered) * ours).sum((1, 2), keepdim=True).sign()
            columns, _ = _match(ordered.transpose(0, 1), ours.transpose(0, 1), best.columns)
            if torch.equal(columns.source, best.columns.source):
                break
            trial = with_columns(
                replace(columns, factors=_signs(columns.take(ordered, 1), ours, (0, 2))), best.rows
            )
            if trial.likeness <= best.likeness:
                break
            best = trial
    return best


def _same(first: Match, second: Match) -> bool:
    plain = all(
        not len(m.twins) and (m.factors is None or bool((m.factors == 1).all())) for m in (first, second)
    )
    return plain and torch.equal(first.source, second.source)


def _signs(theirs: Tensor, ours: Tensor, over: tuple[int, int]) -> Tensor:
    return torch.where((theirs * ours).sum(over) < 0, -1.0, 1.0)


def _match(theirs: Tensor, ours: Tensor, current: Match) -> tuple[Match, float]:
    """Pair the units along the first axis by absolute cosine. A near tie stays with `current`."""
    theirs, ours = theirs.flatten(1), ours.flatten(1)
    stride = theirs.shape[1] // COMPARED_WEIGHTS | 1
    theirs, ours = theirs[:, ::stride], ours[:, ::stride] * theirs[:, ::stride].any(0)
    cosines = (normalize(ours, eps=1e-30) @ normalize(theirs, eps=1e-30).T).abs().nan_to_num(0, 0, 0)
    compared = max(1, int(theirs.any(0).sum()))
    noise = 1 / math.sqrt(compared)
    held = (current.source >= 0).nonzero()[:, 0]
    gains = cosines.index_put((held, current.source[held]), torch.tensor(noise / 2), accumulate=True)
    units, sources = map(torch.from_numpy, linear_sum_assignment(gains.numpy(), maximize=True))
    source = torch.full((len(ours),), -1).index_put((units,), sources)
    return Match(source, len(theirs)), _beyond_chance(
        float(cosines[units, sources].mean()), compared, len(theirs)
    )


def _beyond_chance(cosine: float, length: int, units: int) -> float:
    """How far `cosine` lies from the best that so many random units of that length reach, towards 1."""
    chance = min(0.9, math.sqrt(2 * math.log(2 * units) / length))
    return max(0.0, (cosine - chance) / (1 - chance))


def _as_columns(
    alignment: LayerAlignment, theirs: Tensor, ours: Tensor, vectors: Callable[[], list[Tensor]]
) -> Iterator[Match]:
    """The ways in which a later layer may read this one's units."""
    rows = alignment.rows
    signs = _signs(balanced(alignment.columns.columns_of(rows.take(theirs, 0))), balanced(ours), (1, 2))
    if alignment.likeness > CERTAIN and (signs < 0).any():
        yield replace(rows, factors=signs)  # an odd activation lets a unit change its sign
    kept = rows.source[rows.source >= 0]
    spare = torch.ones(rows.width, dtype=torch.bool).index_fill(0, kept, False).nonzero()[:, 0]
    if len(spare):
        directions = normalize(balanced(theirs).flatten(1), eps=1e-30)
        cosines, nearest = (directions[spare] @ directions[kept].T).max(1)
        twins, originals = spare[cosines > TWIN_COSINE], kept[nearest[cosines > TWIN_COSINE]]
        # How much stronger a twin fires shows in its weights or, behind a normalisation, in that scale.
        for size in [theirs.flatten(1).norm(dim=1), *vectors()] if len(twins) else []:
            ratios = (size[twins] / size[originals]).nan_to_num(1, 1, 1)
            yield replace(rows, twins=twins, originals=originals, ratios=ratios)
    yield rows
