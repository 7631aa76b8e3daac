"""How strongly each copy's code shows in a reading of the suspect.

For a code S and any vector v chosen without S, z = <S, v> / |v| exceeds t with a chance of at most
exp(-t^2 / 2). `exposure.py` handles the vectors that may know something of S.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.origins import id_of
from fedwitness.evidence.patches import Region
from fedwitness.evidence.reading import Evidence
from fedwitness.watermark.keys import CopyKey, Keys

ALL_LAYERS = "all layers"

Basis = Literal["proved", "conditional", "measured"]
Assumption = Literal["stateless", "exact"]  # what a conditional score rests on
Codes = Keys | CopyKey


@dataclass(frozen=True)
class LayerReading:
    """A filtered difference from an unmarked model, in some consecutive rows of one layer."""

    rows: range
    vector: Tensor
    first: int = 0  # where in each row the reading begins
    width: int | None = None  # of a whole row, if only a part was read

    @property
    def columns(self) -> int:
        """The number of values that were read in each row."""
        return len(self.vector) // len(self.rows)

    @classmethod
    def of(cls, region: Region, vector: Tensor, shape: Sequence[int]) -> Self:
        """The reading of a region, in a layer whose whole shape is `shape`."""
        return cls(region.rows, vector, region.columns.start * math.prod(shape[2:]), math.prod(shape[1:]))

    def region(self, shape: Sequence[int]) -> Region:
        """Where the reading lies in a layer of that shape."""
        depth = math.prod(shape[2:])
        return Region(self.rows, range(self.first // depth, (self.first + self.columns) // depth))

    def cropped(self, region: Region, shape: Sequence[int]) -> Self:
        """The part of the reading that lies in the region."""
        held = self.region(shape)
        values = self.vector.reshape(len(held.rows), len(held.columns), -1)
        return self.of(region & held, (region & held).of(values, held).flatten(), shape)


Reading = Mapping[str, LayerReading]


@dataclass(frozen=True)
class Score:
    """How clearly one copy's code shows in the suspect, in its best view."""

    copy: Copy
    z: float  # less the allowance
    view: str  # the layer that was tested, or ALL_LAYERS
    basis: Basis
    allowance: float
    unguarded: float  # the copy's highest z with no allowance. It is no evidence: others can forge it.
    assumes: Assumption | None = None
    proved: "Score | None" = None  # the lower score that assumes nothing, beside a conditional one

    def firmest(self, threshold: float) -> "Score":
        """The proved score, unless only the conditional one passes."""
        return self.proved if self.proved and not self.proved.z < threshold <= self.z else self


def marked_copies(evidence: Evidence, model: int) -> list[Copy]:
    """The model's marked copies. One that was sent again has the same code, and so is listed once."""
    copies = evidence.copies.where(model=model)
    return list({(c.client, c.round, c.stage): c for c in reversed(copies) if c.marked}.values())


def by_view(layers: Tensor) -> Tensor:
    """Additive values for each layer, in the last axis, followed by their sum if there are several."""
    return torch.cat([layers, layers.sum(-1, keepdim=True)], -1) if layers.shape[-1] > 1 else layers


def view_scores(keys: Codes, copies: Sequence[Copy], reading: Reading) -> Tensor:
    """z for each copy and view, with no allowance."""
    return (by_view(products(keys, copies, reading)) / lengths(reading)).nan_to_num(0, 0, 0)


def lengths(reading: Reading) -> Tensor:
    """|v| for each view."""
    energies = torch.stack([layer.vector.double().square().sum() for layer in reading.values()])
    return by_view(energies).sqrt().clamp(min=1e-300)


def products(keys: Codes, copies: Sequence[Copy], reading: Reading) -> Tensor:
    """<S, v> for each copy and layer."""
    return torch.stack([_products(keys, copies, name, layer) for name, layer in reading.items()], dim=1)


def _products(keys: Codes, copies: Sequence[Copy], name: str, layer: LayerReading) -> Tensor:
    scale, width = layer.vector.abs().max().clamp(min=1e-30), layer.width or layer.columns
    vector = (layer.vector / scale).float()

    def code(copy: Copy) -> Tensor:
        rows = keys.code(id_of(copy), name).gaussian(len(layer.rows), width, start=layer.rows.start * width)
        return rows.narrow(1, layer.first, layer.columns).flatten()

    # One code at a time stays in the cache, which beats one large product.
    return torch.stack([vector @ code(copy) for copy in copies]).double() * scale.double()
