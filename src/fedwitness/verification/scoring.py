"""How strongly each copy's code shows in a reading of the suspect.

For a code S and any vector v chosen without S, z = <S, v> / |v| exceeds t with a chance of at most
exp(-t^2 / 2). One thing can tie an innocent client's S to a suspect: its update carries a faint echo of
its code into later models. The most that this echo can add is measured, and taken off z.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.watermark.keys import CopyId, Keys

ALL_LAYERS = "all layers"
# A later model enters a suspect with a weight of 1, or a little more where the leaker extrapolates.
PLAIN_ECHO_WEIGHT = 1.5
# A leaker may cancel some of a later model's drift, such as its own update. This share is taken to remain.
UNEXPLAINED_DRIFT = 0.25


@dataclass(frozen=True)
class LayerReading:
    """A linear filter's output for a stretch of one layer's weights, which starts at weight `start`."""

    start: int
    vectors: Tensor  # row 0: suspect minus reference. Further rows: later models minus the same reference.
    mark_energy: float  # the squared length of the output for one whole mark


@dataclass(frozen=True)
class Score:
    copy: Copy
    z: float  # less the echo's allowance
    view: str  # the layer that was tested, or ALL_LAYERS


def copies_after(evidence: Evidence, copies: Sequence[Copy]) -> int:
    """At least as many as went out after these, which are all the copies of one model."""
    return min(len(evidence.copies) - len(copies), len(evidence.entries) - 1 - copies[-1].index)


def views_of(layers: int) -> int:
    """The tests made on one copy: each layer alone, since the others may be replaced, and all together."""
    return layers + (layers > 1)


def score_copies(
    keys: Keys, copies: Sequence[Copy], reading: Mapping[str, LayerReading], later_copies: int
) -> list[Score]:
    """Each copy's best view. `later_copies` counts the copies of later models that went to anyone."""
    z = view_scores(keys, copies, reading, later_copies)
    views = [*reading, ALL_LAYERS]
    best = z.max(1)
    return [
        Score(copy, value, views[view])
        for copy, value, view in zip(copies, best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def view_scores(
    keys: Keys, copies: Sequence[Copy], reading: Mapping[str, LayerReading], later_copies: int
) -> Tensor:
    """z for each copy and view: the layers in order and then, if there are several, all together."""
    products = torch.stack([_products(keys, copies, name, layer) for name, layer in reading.items()], dim=1)
    energies = torch.stack([layer.vectors.double().square().sum(1) for layer in reading.values()])
    marks = torch.tensor([layer.mark_energy for layer in reading.values()], dtype=torch.float64)[:, None]
    if len(reading) > 1:
        products = torch.cat([products, products.sum(1, keepdim=True)], dim=1)
        energies, marks = (torch.cat([each, each.sum(0, keepdim=True)]) for each in (energies, marks))
    length = energies[:, :1].sqrt().clamp(min=1e-300)
    z = products[:, :, 0] / length[:, 0]
    if energies.shape[1] > 1:
        # Clients hold later models only with their own marks on top, and can average those only so far.
        later = UNEXPLAINED_DRIFT * energies[:, 1:] + 1e-300
        by_clients = length / (later + marks / max(later_copies, 1)).sqrt()
        weight = torch.minimum(length / later.sqrt(), by_clients.clamp(min=PLAIN_ECHO_WEIGHT))
        z = z - (products[:, :, 1:].abs() * weight / length).amax(2)
    return z.nan_to_num(0, 0, 0)


def _products(keys: Keys, copies: Sequence[Copy], name: str, layer: LayerReading) -> Tensor:
    size = layer.vectors.shape[1]
    scale = layer.vectors.abs().amax(1, keepdim=True).clamp(min=1e-30)
    vectors = (layer.vectors / scale).float()
    streams = [keys.code(CopyId(copy.client, copy.round, copy.stage), name) for copy in copies]
    # One code at a time stays in the cache, which beats one large product.
    products = [vectors @ stream.gaussian(size, start=layer.start) for stream in streams]
    return torch.stack(products).double() * scale.double().T
