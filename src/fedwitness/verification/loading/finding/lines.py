"""Where each row of a matrix lies among the lines of many tensors.

Converters fuse, split, stack and interleave matrices, but leave either the rows or the columns whole. A few
rows are looked up among all the lines. Their neighbours mostly lie at the same offset, which is quick to try.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedwitness.verification.loading.finding.views import spread

COMPARED = 64  # values of each line: enough to tell a rounded row from a million others
SAMPLE_COST = 20_000  # taking a sample of a small tensor lasts as long as so many cosines
_GATHERING = 16  # and so does the cosine of one row with a line of its own
_PROBED_VALUES = 2048  # in the first rows that are looked up; each further look takes twice as many
_MOST_COSINES = 1 << 25  # held at once
_MOST_ORDERS = 64  # that one look tries on all rows
_ODDS = 1e4  # against chance giving a match, in all that one look compares
# A row changes its line for one that is nearer by this share of the way. From one that is clearly like it, it
# must gain the second figure, since a clone of its block may have a fainter mark.
_NEARER, _CLEAR_GAIN = 0.3, 0.15
_SIGNED_BELOW = (
    32  # values: a longer line may have changed its sign, and a shorter one would then fit anything
)
_LEAST_MEAN = 0.3  # of the rows' cosines: heavy pruning leaves more, and unrelated layers have less


@dataclass
class Effort:
    """How many more cosines of lines a search may work out, so that decoys cannot make it run on."""

    left: int

    def allows(self, cosines: int) -> bool:
        """Spend that many, and tell whether there were enough."""
        self.left -= cosines
        return self.left >= 0


def match_lines(ours: Tensor, pool: Tensor, sizes: Tensor, effort: Effort) -> tuple[Tensor, float] | None:
    """For each of our rows, its line in `pool`, or -1, and their mean cosine. None if they are not there.

    Rows and lines are unit vectors, or zero where nothing is known. The pool is made of blocks of `sizes`.
    """
    blocks, lines = torch.repeat_interleave(sizes), torch.arange(len(pool))
    source, cosines = torch.full((len(ours),), -1), torch.full((len(ours),), -3.0)
    known, holders = ours.any(1), torch.zeros(len(sizes), dtype=torch.bool)
    waiting, count, searched = known.clone(), _PROBED_VALUES // ours.shape[1], pool

    def offer(rows: Tensor, to: Tensor, bar: float, in_runs: bool = False) -> None:
        new = _unsigned((ours[rows] * pool[to]).sum(1), ours)
        new = _with_neighbours(new, _SIGNED_BELOW // ours.shape[1]) if in_runs else new
        nearer = new - (old := cosines[rows]) > torch.where(old > bar, _CLEAR_GAIN, _NEARER * (1 - old))
        source[rows[nearer]], cosines[rows[nearer]] = to[nearer], new[nearer]

    while waiting.any():
        probes = waiting.nonzero()[:, 0]
        probes = probes[spread(len(probes), min(count, max(8, _MOST_COSINES // len(lines))))]
        if not effort.allows(len(probes) * len(lines)):
            break
        table = ours[probes] @ searched.T
        # Trained rows are more alike than random ones, as if they were shorter.
        length = min(ours.shape[1], table.numel() / max(float(table.norm()) ** 2 - len(probes), 1e-9))
        best, places = _unsigned(table, ours).max(1)
        bar = (1 - math.exp(-_beyond_chance(table.numel()) / length)) ** 0.5
        hits = best > bar
        orders = list(_orders(table, probes, places - probes, hits, length, len(ours), blocks[lines]))
        if not orders and not hits.any():
            break
        for order in orders:
            rows = ((order >= 0) & (order < len(lines)) & (cosines < max(bar, 1 - _CLEAR_GAIN))).nonzero()[
                :, 0
            ]
            if len(rows) and effort.allows(_GATHERING * len(rows)):
                offer(rows, lines[order[rows]], bar, in_runs=True)
        offer(probes[hits], lines[places[hits]], bar)
        waiting, count = waiting.index_fill(0, probes, False) & (cosines < bar), 2 * count
        holders = _holders(blocks[source[held := known & (source >= 0)]], cosines[held], len(sizes), length)
        if len(lines) == len(pool) and sizes[holders].sum() >= len(ours):  # the others need no further look
            lines = holders[blocks].nonzero()[:, 0]
            searched = pool[lines]
    source[~holders[blocks[source]]] = -1
    held = known & (source >= 0)
    mean = float(cosines[held].sum() / min(known.sum(), sizes[holders].sum()).clamp(min=1))
    return (source, mean) if mean >= _LEAST_MEAN else None


def _unsigned(cosines: Tensor, ours: Tensor) -> Tensor:
    return cosines if ours.shape[1] < _SIGNED_BELOW else cosines.abs()


def _with_neighbours(cosines: Tensor, count: int) -> Tensor:
    """Short rows fit by chance, so each is judged mostly by so many before it, or else by those after it."""
    if count < 2:
        return cosines
    sums = pad(cosines, (count + 1, count)).cumsum(0)
    means = (sums[count:] - sums[:-count]) / count
    return (cosines + 3 * means[: len(cosines)].maximum(means[count + 1 :])) / 4


def _beyond_chance(trials: int) -> float:
    """The square of the standard score that chance does not reach in so many trials."""
    return 2 * math.log(_ODDS * trials)


def _holders(blocks: Tensor, cosines: Tensor, count: int, length: float) -> Tensor:
    """Which of so many blocks really hold the rows that were put there, and were not just run on into."""
    rows = blocks.bincount(minlength=count)
    means = blocks.bincount(cosines, count) / rows.clamp(min=1)
    return (means > means.max() / 2) & (
        (means.square() * rows * length > _beyond_chance(1)) | (means == means.max())
    )


def _orders(
    table: Tensor, probes: Tensor, offsets: Tensor, hits: Tensor, length: float, rows: int, blocks: Tensor
) -> Iterator[Tensor]:
    """The regular orders that the probes' cosines speak for, the best first, each as a line for every row."""
    sums, terms = torch.zeros(rows + table.shape[1]), torch.zeros(rows + table.shape[1])
    for probe, cosines in zip(probes.tolist(), table, strict=True):
        sums[rows - probe :][: len(cosines)] += cosines
        terms[rows - probe :][: len(cosines)] += 1
    shared = (offsets[hits] + rows).bincount(minlength=len(sums)) > 1
    likely = (shared | (sums.clamp(min=0).square() * length > terms * _beyond_chance(len(sums)))).nonzero()[
        :, 0
    ]
    every = torch.arange(rows)
    # An axis may also have been split in three, with the last two parts swapped. That is how rotary pairs
    # and a flattened channels-last map differ from ours.
    sizes = blocks.bincount()
    starts = (sizes.cumsum(0) - sizes)[sizes == rows][: _MOST_ORDERS * 4]
    if len(starts) and len(splits := _splits(rows)):
        places = starts[:, None, None] + _swapped(probes, splits[:, :1], splits[:, 1:])
        totals = table[torch.arange(len(probes)), places].sum(2)
        total, (block, split) = float(totals.max()), divmod(int(totals.argmax()), len(splits))
        if total > max(float(sums.max()), (len(probes) * _beyond_chance(totals.numel()) / length) ** 0.5):
            yield starts[block] + _swapped(every, *splits[split])
    for offset in likely[sums[likely].argsort(descending=True)[:_MOST_ORDERS]]:
        yield every + offset - rows


def _splits(size: int) -> Tensor:
    """Each pair of factors whose product divides `size`."""
    numbers = torch.arange(size // 2 + 1)[2:]
    factors = numbers[size % numbers == 0]
    pairs = torch.cartesian_prod(factors, factors)
    return pairs[size % pairs.prod(1) == 0]


def _swapped(places: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
    within = places % (outer * inner)
    return places - within + within % inner * outer + within // inner
