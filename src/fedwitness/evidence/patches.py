"""Patches: nested rectangles of each marked layer, to which a checkpoint commits one by one.

A bundle can then show a small part of an unmarked model, and a pruned run can keep one, and either is still
checked against the line that was signed before any copy left. The run's recipe fixes their sizes.

Digests are worked out alike for tensors and for stored arrays, so checking a run needs no torch.
"""

from __future__ import annotations

import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedwitness.tensors import State, digest
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import PatchRecipe

if TYPE_CHECKING:
    from torch import Tensor

DIGESTS = "digests"  # in a file of patches: those of all the model's patches, a row each


@dataclass(frozen=True)
class Region:
    """A rectangle along the first two axes of a layer's coded tensor."""

    rows: range
    columns: range

    def of(self, tensor: Tensor, held: Region | None = None) -> Tensor:
        """Cut this region out of a whole layer, or out of the part `held`."""
        top, left = (held.rows.start, held.columns.start) if held else (0, 0)
        rows, columns = self.rows, self.columns
        if top > rows.start or left > columns.start:
            raise IndexError("The region begins outside the part that is held.")
        return tensor[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]

    def __and__(self, other: Region) -> Region:
        pairs = (self.rows, other.rows), (self.columns, other.columns)
        return Region(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))


@dataclass(frozen=True)
class Patch:
    """One region of a layer's values, with the salt of its digest."""

    values: Tensor
    place: Tensor  # its first row and column
    salt: Tensor  # or else the digests of a public starting model would give the secret places away
    down: Tensor | None = None  # an adapter's other factor, whole

    @classmethod
    def stored_in(cls, tensors: Mapping[str, Tensor], layer: str) -> Self:
        values, place, salt = (tensors[f"{layer}/{part}"] for part in ("values", "place", "salt"))
        return cls(values, place, salt, tensors.get(f"{layer}/down"))

    @property
    def region(self) -> Region:
        (top, left), (rows, columns) = self.place.tolist(), self.values.shape[:2]
        return Region(range(top, top + rows), range(left, left + columns))

    def tensors(self, layer: str) -> State:
        return {f"{layer}/{part}": tensor for part, tensor in vars(self).items() if tensor is not None}

    def digest(self, layer: str) -> bytes:
        return bytes.fromhex(digest(self.tensors(layer)))


@dataclass(frozen=True)
class Excerpt:
    """At most one patch of each layer of a model, with the digests that tie them to its checkpoint."""

    patches: dict[str, Patch]
    digests: Tensor

    @classmethod
    def stored_in(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Raises KeyError if a part is missing."""
        layers = sorted({name.rpartition("/")[0] for name in tensors if name != DIGESTS})
        return cls({layer: Patch.stored_in(tensors, layer) for layer in layers}, tensors[DIGESTS])

    def tensors(self) -> State:
        parts = (patch.tensors(layer) for layer, patch in self.patches.items())
        return {name: tensor for part in parts for name, tensor in part.items()} | {DIGESTS: self.digests}

    def belongs_to(self, root: str | None) -> bool:
        """Whether these patches are among those that a checkpoint's `root` commits to."""
        if not str(self.digests.dtype).endswith("uint8") or self.digests.shape[1:] != (32,):
            return False
        listed = {bytes(row) for row in self.digests.tolist()}
        return root_of(self.digests) == root and all(p.digest(n) in listed for n, p in self.patches.items())


def root_of(digests: Any) -> str:
    """Combine the patches' digests into what a checkpoint records as `patches`."""
    return hashlib.sha256(np.asarray(digests).tobytes()).hexdigest()


class Patchwork:
    """Where a run's patches lie. Level 0 of a layer is all that a trace reads, and each further one half."""

    def __init__(
        self,
        keys: Keys,
        layout: Layout,
        like: Mapping[str, Any],
        recipe: PatchRecipe,
        rest: Mapping[str, Any] = {},
    ) -> None:
        """`rest` has the adapters' tensors that no message holds."""
        self._keys, self._layout, self._smallest = keys, layout, recipe.smallest
        self._rest = rest
        self.shapes = {layer: layout.carrier(layer, like).shape for layer in layout.carriers}
        columns = sum(math.prod(shape[1:]) for shape in self.shapes.values())
        self._most_rows = max(recipe.fewest_rows, min(recipe.most_rows, recipe.values // columns))
        self.regions = {layer: self._nested(layer) for layer in layout.carriers}

    def size(self, layer: str, level: int) -> int:
        region = self.regions[layer][level]
        return len(region.rows) * len(region.columns) * math.prod(self.shapes[layer][2:])

    def down(self, layer: str, model: Mapping[str, Any]) -> Tensor | None:
        """The adapter's factor that holds no code, which messages need not hold."""
        return self._layout.down(layer, ChainMap(model, self._rest))  # type: ignore[arg-type]

    def cut(self, model: State | Excerpt, layer: str, level: int) -> Patch:
        """Cut patches from a whole model, or from an excerpt whose patch is at least as large."""
        import torch

        patch = self._patch(model, layer, level)
        return replace(patch, place=torch.tensor(patch.place), salt=torch.tensor(patch.salt))

    def root(self, model: Mapping[str, Any]) -> str:
        """Give what the model's checkpoint records as `patches`."""
        return root_of(self._digests(model))

    def digests(self, model: State) -> Tensor:
        """Give the digest of every patch of the model, one a row."""
        import torch

        return torch.tensor(self._digests(model))

    def excerpt(self, model: State | Excerpt, levels: Mapping[str, int]) -> Excerpt:
        """Cut one patch from each layer, at the given levels."""
        digests = model.digests if isinstance(model, Excerpt) else self.digests(model)
        return Excerpt({layer: self.cut(model, layer, level) for layer, level in levels.items()}, digests)

    def _patch(self, model: Mapping[str, Any] | Excerpt, layer: str, level: int) -> Patch:
        region = self.regions[layer][level]
        if isinstance(model, Excerpt):
            held = model.patches[layer]
            values, down = region.of(held.values, held.region), held.down
        else:
            values = region.of(self._layout.carrier(layer, model))
            down = self.down(layer, model)
        place: Any = np.array([region.rows.start, region.columns.start], np.int64)
        salt: Any = self._keys.stream("patch salt", layer, level).octets(32)
        return Patch(values, place, salt, down)

    def _digests(self, model: Mapping[str, Any]) -> Any:
        each = (
            self._patch(model, layer, level).digest(layer)
            for layer, regions in self.regions.items()
            for level in range(len(regions))
        )
        return np.frombuffer(b"".join(each), np.uint8).reshape(-1, 32)

    def _nested(self, layer: str) -> list[Region]:
        shape = self.shapes[layer]
        depth = math.prod(shape[2:])
        count = shape[0] if self._layout.kind(layer).read_whole else min(self._most_rows, shape[0])
        (first,) = self._keys.stream("rows read", layer).below(shape[0] - count + 1, 1)
        rows, columns = range(first, first + count), range(shape[1])
        regions = [Region(rows, columns)]
        # The longer side is halved, since a training copy's allowance grows with the sum of the sides.
        while len(rows) * len(columns) * depth >= 2 * self._smallest and len(rows) * len(columns) > 1:
            across = len(rows) == 1 or (len(columns) > 1 and len(columns) * depth > len(rows))
            side = columns if across else rows
            (skip,) = self._keys.stream("patch", layer, len(regions)).below(len(side) // 2 + 1, 1)
            half = side[skip : skip + (len(side) + 1) // 2]
            rows, columns = (rows, half) if across else (half, columns)
            regions.append(Region(rows, columns))
        return regions
