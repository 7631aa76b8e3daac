"""Which of a suspect's units is which of the reference's, from the weights alone and without any code.

A leaker can permute, rescale, split, add and remove units without changing what the model computes. No
graph is needed to undo that: a layer's columns are the units of some earlier layer, so each is tried.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name

COMPARED_WEIGHTS = 1024  # of each unit: plenty to tell units apart
MIN_COLUMN_WEIGHTS = 24  # shorter columns match anything
MAX_MATCHED_COLUMNS = 4096
TWIN_COSINE = 0.95
CERTAIN, DOUBTFUL = 0.6, 0.02  # of the way from a chance match to a perfect one


def _none() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class Match:
    source: Tensor  # for each unit of the reference, the suspect's unit, or -1
    width: int  # the number of the suspect's units
    factors: Tensor | None = None  # for each unit of the reference
    twins: Tensor = field(default_factory=_none)  # further units that repeat a matched one
    originals: Tensor = field(default_factory=_none)
    ratios: Tensor = field(default_factory=torch.Tensor)

    @classmethod
    def in_order(cls, units: int, width: int) -> "Match":
        source = torch.arange(units)
        return cls(source.masked_fill(source >= width, -1), width)

    def take(self, values: Tensor, axis: int) -> Tensor:
        """`values` in the reference's order along `axis`, with zeros for missing units."""
        factors = (self.source >= 0) * (1.0 if self.factors is None else self.factors)
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        return values.index_select(axis, self.source.clamp(min=0)) * factors.view(shape)

    def columns_of(self, blocks: Tensor) -> Tensor:
        if len(self.twins):
            blocks = blocks.index_add(1, self.originals, blocks[:, self.twins] * self.ratios[:, None])
        return self.take(blocks, 1)


@dataclass(frozen=True, eq=False)
class LayerAlignment:
    rows: Match
    columns: Match
    likeness: float  # 0 for a chance match, 1 for equal weights

    def apply(self, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """The suspect's weight as (rows, columns, weights of each), in the reference's order."""
        chosen = replace(self.rows, source=self.rows.source[rows])
        return self.columns.columns_of(chosen.take(_blocks(weight, self.columns.width), 0))


def align(suspect: State, reference: State, layers: Sequence[str]) -> dict[str, LayerAlignment]:
    """`layers` are in the order in which they run. One that is missing or cannot fit is left out."""
    aligned: dict[str, LayerAlignment] = {}
    earlier: list[Match] = []
    for position, layer in enumerate(layers):
        if weight_name(layer) not in suspect:
            continue
        ours, theirs = reference[weight_name(layer)].float(), _tamed(suspect[weight_name(layer)])
        if ours.shape[2:] != theirs.shape[2:] or ours.ndim != theirs.ndim or not theirs.numel():
            continue
        units = ours.shape[1]
        before = reference[weight_name(layers[position - 1])]
        if position and ours.ndim == 2 and before.ndim == 4 and units % len(before) == 0:
            units = len(before)  # a flattened map: each channel is a run of columns
        width, rest = divmod(theirs.shape[1] * units, ours.shape[1])
        if rest or not width:
            continue
        options = [match for match in reversed(earlier) if (len(match.source), match.width) == (units, width)]
        options.insert(0, Match.in_order(units, width))
        theirs, ours = _blocks(theirs, width), _blocks(ours, units)
        aligned[layer] = _align_layer(theirs, ours, options, columns_can_move=position > 0)
        earlier.extend(_as_columns(aligned[layer], theirs, ours, _vectors_after(suspect, layer)))
    return aligned


def balanced(blocks: Tensor) -> Tensor:
    """Rows and columns brought to equal norms, which undoes any rescaling of units."""
    for _ in range(4):
        blocks = normalize(normalize(blocks, dim=(1, 2), eps=1e-30), dim=(0, 2), eps=1e-30)  # type: ignore[arg-type]
    return blocks


def _tamed(weight: Tensor) -> Tensor:
    return weight.float() / weight.abs().max().clamp(min=1e-30) if weight.numel() else weight


def _blocks(weight: Tensor, columns: int) -> Tensor:
    return weight.reshape(len(weight), columns, -1)


def _align_layer(
    theirs: Tensor, ours: Tensor, options: list[Match], columns_can_move: bool
) -> LayerAlignment:
    ours = balanced(ours)
    rows = Match.in_order(len(ours), len(theirs))

    def with_columns(columns: Match, rows: Match) -> LayerAlignment:
        matched, likeness = _match(balanced(columns.columns_of(theirs)), ours, rows)
        return LayerAlignment(matched, columns, likeness)

    tried: list[LayerAlignment] = []
    for columns in options:
        if not any(_same(columns, each.columns) for each in tried):
            tried.append(with_columns(columns, rows))
    best = max(tried, key=lambda each: each.likeness)
    if best.likeness < DOUBTFUL:  # a match by chance would scramble a layer that was never reordered
        return LayerAlignment(rows, options[0], best.likeness)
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
    plain = all(match.factors is None and not len(match.twins) for match in (first, second))
    return plain and torch.equal(first.source, second.source)


def _signs(theirs: Tensor, ours: Tensor, over: tuple[int, int]) -> Tensor:
    return torch.where((theirs * ours).sum(over) < 0, -1.0, 1.0)


def _match(theirs: Tensor, ours: Tensor, current: Match) -> tuple[Match, float]:
    """Pair the units along the first axis by absolute cosine. A near tie stays with `current`."""
    theirs, ours = theirs.flatten(1), ours.flatten(1)
    stride = theirs.shape[1] // COMPARED_WEIGHTS | 1
    theirs, ours = theirs[:, ::stride], ours[:, ::stride] * theirs[:, ::stride].any(0)
    cosines = (normalize(ours, eps=1e-30) @ normalize(theirs, eps=1e-30).T).abs().nan_to_num(0, 0, 0)
    noise = 1 / math.sqrt(max(1, int(theirs.any(0).sum())))
    held = (current.source >= 0).nonzero()[:, 0]
    gains = cosines.index_put((held, current.source[held]), torch.tensor(noise / 2), accumulate=True)
    units, sources = map(torch.from_numpy, linear_sum_assignment(gains.numpy(), maximize=True))
    source = torch.full((len(ours),), -1).index_put((units,), sources)
    chance = min(0.9, noise * math.sqrt(2 * math.log(2 * len(theirs))))
    likeness = (float(cosines[units, sources].mean()) - chance) / (1 - chance)
    return Match(source, len(theirs)), max(0.0, likeness)


def _vectors_after(suspect: State, layer: str) -> list[Tensor]:
    """The layer's bias and its normalisation's parameters, as far as the order of the tensors tells."""
    tensors = list(suspect.values())
    at = list(suspect).index(weight_name(layer))
    return [tensor.float() for tensor in tensors[at + 1 : at + 4] if tensor.shape == tensors[at].shape[:1]]


def _as_columns(
    alignment: LayerAlignment, theirs: Tensor, ours: Tensor, vectors: list[Tensor]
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
        for size in [theirs.flatten(1).norm(dim=1), *vectors] if len(twins) else []:
            ratios = (size[twins] / size[originals]).nan_to_num(1, 1, 1)
            yield replace(rows, twins=twins, originals=originals, ratios=ratios)
    yield rows
