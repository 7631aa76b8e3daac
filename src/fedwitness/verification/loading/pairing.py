"""Pair the run's layers with a suspect's when the names do not say which is which.

No client's code is consulted, so a wrong pair can lose a trace but not fake one.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np

from fedwitness.verification.loading.layers import Layer, spread_distance, value_distance
from fedwitness.verification.loading.tree import natural_key

Pairs = dict[Layer, Layer]  # the run's layer -> the suspect's
_Item = TypeVar("_Item")
_MARGIN = 2  # how many times farther every rival must be: layers that are alike by chance are about as far
# Reordering units leaves a layer's spread as it was, but for the 1% that a mark or rounding moves it. Spread
# is weak evidence, so it overrules the file's order only when it is that close, and by a wider margin.
_SAME_SPREAD, _SPREAD_MARGIN = 0.02, 3
_TIE = 1e-9  # added to every distance, so that two exact matches count as rivals


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Hashable, list[_Item]]:
    """The items in lists, by their key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without_numbers(name: str) -> str:
    """The name with # in place of each number."""
    return re.sub(r"[0-9]+", "#", name)


def pair_layers(ours: list[Layer], theirs: list[Layer], *, ordered: bool) -> Pairs:
    """As many pairs as the evidence settles, trying the strongest evidence first."""
    pairs: Pairs = {}
    theirs_by_kind = grouped(theirs, lambda layer: layer.kind)
    for kind, members in grouped(ours, lambda layer: layer.kind).items():
        pool = _Pool(members, theirs_by_kind[kind], pairs)
        pool.take_nearest(value_distance, _MARGIN)
        for part in pool.split_by_shape():
            part.take_nearest(spread_distance, _SPREAD_MARGIN, within=_SAME_SPREAD)
            part.take_in_order(ordered)
            part.take_nearest(_name_distance, _MARGIN)
            if len(part.ours) <= len(part.theirs):  # if the file lacks layers, a guess would hide which ones
                part.take_nearest(spread_distance, _MARGIN)
    return pairs


def _name_distance(ours: Layer, theirs: Layer) -> float:
    return 0 if f".{theirs.name}".endswith(f".{ours.name}") else math.inf


class _Pool:
    """Layers of one kind that are still unpaired."""

    def __init__(self, ours: list[Layer], theirs: list[Layer], pairs: Pairs) -> None:
        self.ours = ours
        self.theirs = theirs
        self._pairs = pairs

    def split_by_shape(self) -> list["_Pool"]:
        """Split the pool by shape, if no width has changed. Otherwise equal shapes may be a coincidence."""
        if Counter(layer.shapes for layer in self.ours) - Counter(layer.shapes for layer in self.theirs):
            return [self]
        theirs = grouped(self.theirs, lambda layer: layer.shapes)
        ours = grouped(self.ours, lambda layer: layer.shapes)
        return [_Pool(members, theirs[shapes], self._pairs) for shapes, members in ours.items()]

    def take_nearest(
        self, distance: Callable[[Layer, Layer], float], margin: float, within: float = math.inf
    ) -> None:
        """Pair layers that are each other's nearest, with every rival `margin` times as far away."""
        if not (self.ours and self.theirs):
            return
        distances = np.array([[distance(a, b) for b in self.theirs] for a in self.ours]) + _TIE
        taken: Pairs = {}
        progress = True
        while progress:
            progress = False
            for row, layer in enumerate(self.ours):
                column = int(distances[row].argmin())
                best = distances[row, column]
                near = (distances[row] < margin * best).sum() + (distances[:, column] < margin * best).sum()
                if best < within and near == 2:  # the pair itself, once in its row and once in its column
                    taken[layer] = self.theirs[column]
                    distances[row] = distances[:, column] = math.inf
                    progress = True
        self._take(taken)

    def take_in_order(self, ordered: bool) -> None:
        """Pair layers by the file's order, or else by the numbers in names that are otherwise equal."""
        if len(self.ours) != len(self.theirs):
            return
        if ordered:
            self._take(dict(zip(self.ours, self.theirs, strict=True)))
        elif len({without_numbers(layer.name) for layer in self.theirs}) == 1:
            numbered = sorted(self.theirs, key=lambda layer: natural_key(layer.name))
            self._take(dict(zip(self.ours, numbered, strict=True)))

    def _take(self, pairs: Pairs) -> None:
        self._pairs.update(pairs)
        taken = set(pairs.values())
        self.ours = [layer for layer in self.ours if layer not in pairs]
        self.theirs = [layer for layer in self.theirs if layer not in taken]
