"""Reading a run's adapters out of a suspect, which may hold them in another basis or rank, or merged.

Any invertible matrix can be put between an adapter's two factors, so only their product tells. Times the
pseudo-inverse of the run's own `down`, that product gives the `up` that was marked. Nothing here sees a code.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedwitness.evidence.patches import Region
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.loading import LowRank
from fedwitness.verification.references import References
from fedwitness.verification.whitebox.alignment import LayerAlignment
from fedwitness.verification.whitebox.matrices import plain_name

LEAST_SLOPE = 1e-6  # a unit that is scaled by less than this has been removed
BEYOND_CHANCE = 5.0  # standard deviations; a mistake only turns no-match into inconclusive


class AdapterReader:
    """Reads a suspect's adapters against `models`, the unmarked ones that it may descend from."""

    def __init__(
        self, evidence: Evidence, references: References, models: Iterable[int], layers: Iterable[str]
    ) -> None:
        self._layout = layout = evidence.marked_layout
        self._shapes, self._models = evidence.carrier_shapes, list[int]()
        inverses: dict[str, list[Tensor]] = {layer: [] for layer in layers if layer in layout.adapters}
        for number in filter(references.has, models if inverses else ()):
            self._models.append(number)
            for layer, each in inverses.items():
                down = references.down(number, layer).flatten(1).float()
                each.append(torch.linalg.pinv(down * layout.adapters[layer].scale))
        # Side by side, so that one pass over a large suspect serves every round.
        self._inverses = {layer: torch.cat(each, 1) for layer, each in inverses.items() if each}
        self._references = references

    def read(
        self,
        changes: Mapping[str, LowRank],
        suspect: Mapping[str, Tensor],
        base: Mapping[str, Tensor],
        alignment: Mapping[str, LayerAlignment],
    ) -> dict[str, dict[int, Tensor]]:
        """For each layer and model, the suspect's `up` in that model's basis, as (rows, rank, 1)."""
        found = {}
        for layer, inverses in self._inverses.items():
            readings = []
            if change := self._change(changes, layer):
                readings.append((change.up @ (change.down @ inverses.to(change.down))).float())
            if layer in alignment:
                merged = _difference(
                    alignment[layer].apply(suspect[layer]).flatten(1), base[layer].flatten(1)
                )
                reading = merged @ inverses
                readings += [*(reading + each for each in readings), reading]
            if readings:
                best = self._likeliest(layer, readings).nan_to_num(0, 0, 0)
                found[layer] = dict(
                    zip(self._models, best[:, :, None].chunk(len(self._models), 1), strict=True)
                )
        return found

    def may_descend(self, changes: Mapping[str, LowRank]) -> bool:
        """Whether the suspect's own adapters read the inputs that the run's do, or are too small to tell.

        A few steps of training can change `up` beyond recognition, since it starts at zero. `down` starts
        large and random, and its rows stay near the space that they spanned, in any basis.
        """
        excess, room, variance = torch.zeros(len(self._models)), 0.0, 0.0
        fitting = {layer: change for layer in self._inverses if (change := self._change(changes, layer))}
        for layer, change in fitting.items():
            rows = change.down[change.down.any(1)].double()
            rows = normalize(rows / rows.abs().amax(1, keepdim=True)).float()
            spans = torch.linalg.qr(torch.stack(self._inverses[layer].chunk(len(self._models), 1))).Q
            # The share of a random row that lies in a span follows a beta distribution.
            width, rank = spans.shape[1:]
            chance = rank / width
            excess += (rows @ spans).square().sum((1, 2)) - len(rows) * chance
            room += len(rows) * (1 - chance)
            variance += len(rows) * 2 * chance * (1 - chance) / (width + 2)
        return bool(fitting) and float(excess.max()) >= min(BEYOND_CHANCE * variance**0.5, room / 2) - 1e-3

    def _change(self, changes: Mapping[str, LowRank], layer: str) -> LowRank | None:
        """The suspect's adapter for that layer, if it has one that fits."""
        change = changes.get(plain_name(self._layout, self._layout.weight(layer)))
        shape = self._shapes[layer][0], len(self._inverses[layer])
        return change if change and (len(change.up), change.down.shape[1]) == shape else None

    def _likeliest(self, layer: str, readings: list[Tensor]) -> Tensor:
        """The reading most like the run's adapter. Weights may add only noise, and an adapter be a decoy."""
        last, (rows, rank, *_) = self._models[-1], self._shapes[layer]
        region = (self._references.regions(last) or {}).get(layer) or Region(range(rows), range(rank))
        latest = self._references.part(last, layer, region).flatten(1)
        likeness = [(region.of(each[:, -rank:]) * latest).sum() / (each.norm() + 1e-30) for each in readings]
        return readings[int(torch.stack(likeness).nan_to_num(0, 0, 0).argmax())]


def _difference(merged: Tensor, base: Tensor) -> Tensor:
    """What was added to the frozen weights, with any scaling of rows and columns divided out."""
    base = base * (merged != 0)  # a zero was pruned
    energy = base.square()
    for axis in (1, 0, 1):
        slopes = (merged * base).sum(axis, keepdim=True) / energy.sum(axis, keepdim=True)
        merged = merged / torch.where(slopes.abs() > LEAST_SLOPE, slopes, 1)
    return merged - base
