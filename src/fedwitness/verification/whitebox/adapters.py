"""Reading a run's adapters out of a suspect, which may hold them in another basis or rank, or merged.

Any invertible matrix can be put between an adapter's two factors, so only their product tells. Times the
pseudo-inverse of the run's own `down`, that product gives the `up` that was marked. Nothing here sees a code.
"""

from collections.abc import Iterable, Iterator, Mapping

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
                adapter = layout.adapters[layer]
                down = adapter.down_blocks(references.down(number, layer)).float()
                each.append(torch.linalg.pinv(down * adapter.scale))
        # Side by side, so that one pass over a large suspect serves every round.
        self._inverses = {layer: torch.cat(each, 2) for layer, each in inverses.items() if each}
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
        for layer in self._inverses:
            factors = self._factors(changes, layer)
            readings = list(self._of_factors(layer, *factors)) if factors else []
            if layer in alignment:
                merged = alignment[layer].apply(suspect[layer]).flatten(1)
                for reading in self._of_merged(layer, merged, base[layer].flatten(1)):
                    readings += [*(reading + each for each in readings[:1]), reading]
            if readings:
                best = readings[self._likeliest(layer, readings)].nan_to_num(0, 0, 0)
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
        shared = (layer for layer in self._inverses if not self._layout.adapters[layer].local)
        fitting = {layer: factors[1] for layer in shared if (factors := self._factors(changes, layer))}
        for layer, down in fitting.items():
            count, rows = int(down.any(2).sum()), down.double()
            rows = normalize((rows / rows.abs().amax(2, keepdim=True)).nan_to_num(0), dim=2).float()
            spans = torch.linalg.qr(torch.stack(self._inverses[layer].chunk(len(self._models), 2))).Q
            # The share of a random row that lies in a span follows a beta distribution.
            width, rank = spans.shape[2:]
            chance = rank / width
            excess += (rows @ spans).square().sum((1, 2, 3)) - count * chance
            room += count * (1 - chance)
            variance += count * 2 * chance * (1 - chance) / (width + 2)
        return bool(fitting) and float(excess.max()) >= min(BEYOND_CHANCE * variance**0.5, room / 2) - 1e-3

    def _factors(self, changes: Mapping[str, LowRank], layer: str) -> tuple[Tensor, Tensor] | None:
        """The `up` and `down` of the suspect's adapter for that layer, if it has one that fits."""
        adapter = self._layout.adapters[layer]
        if not (change := changes.get(plain_name(self._layout, self._layout.weight(layer)))):
            return None
        if len(change.down) % adapter.parts or change.up.shape[adapter.form == "experts"] % adapter.blocks:
            return None
        up, down = adapter.factors(change.up, change.down)
        return (up, down) if up.shape[2] == down.shape[1] and self._fits(layer, up, down) else None

    def _fits(self, layer: str, up: Tensor, down: Tensor) -> bool:
        """Whether `up` has the rows of the run's product, and `down` its columns."""
        return (len(up) * up.shape[1], down.shape[2]) == (
            self._shapes[layer][0],
            self._inverses[layer].shape[1],
        )

    def _of_factors(self, layer: str, up: Tensor, down: Tensor) -> Iterator[Tensor]:
        """The ways to read a pair of factors."""
        adapter, rank = self._layout.adapters[layer], self._shapes[layer][1]
        seen = down @ self._inverses[layer].to(down)
        yield (up @ seen).flatten(0, 1).float()
        if (
            up.shape[2] == 2 * rank
        ):  # so PEFT saves PiSSA's for the plain base: the second half undoes its start
            yield (up[:, :, :rank] @ seen[:, :rank]).flatten(0, 1).float()
        if adapter.local and up.shape[2] == rank:
            yield up.flatten(0, 1).float().repeat(1, len(self._models))
        if adapter.local and adapter.flipped and adapter.blocks == 1:
            yield self._within_span(layer, normalize(up[0].double(), dim=0, eps=1e-300).float())

    def _of_merged(self, layer: str, merged: Tensor, base: Tensor) -> Iterator[Tensor]:
        """The reading of what was merged into the weights, unless that has another shape than the product."""
        adapter, inverses, rank = self._layout.adapters[layer], self._inverses[layer], self._shapes[layer][1]
        changes = [self._layout.as_product(layer, each) for each in _differences(merged, base)]
        if not self._fits(layer, changes[0], changes[0]):  # PEFT cannot merge a grouped convolution's adapter
            return
        if adapter.local and adapter.flipped and adapter.blocks == 1:
            # Enough of the product's columns to span them all, if the model is whole.
            region, ours = self._held(self._models[-1], layer)
            readings = [
                self._within_span(layer, each[0] @ (each[0, region.rows].T @ ours)) for each in changes
            ]
            yield readings[self._likeliest(layer, readings)]
        else:
            trials = [(each @ inverses[:, :, -rank:]).flatten(0, 1) for each in changes]
            yield (changes[self._likeliest(layer, trials)] @ inverses).flatten(0, 1)

    def _within_span(self, layer: str, basis: Tensor) -> Tensor:
        """Each model's `up`, as nearly as the columns of `basis` can give it.

        That needs no `down`. What it adds to the unmarked `up` is the part of the code outside its own span.
        """
        basis, parts = basis.nan_to_num(0, 0, 0), []
        for number in self._models:
            region, ours = self._held(number, layer)
            mix = basis.new_zeros(basis.shape[1], self._shapes[layer][1])
            mix[:, region.columns] = torch.linalg.pinv(basis[region.rows]) @ ours
            parts.append(basis @ mix)
        return torch.cat(parts, 1)

    def _held(self, number: int, layer: str) -> tuple[Region, Tensor]:
        """As much of that model's `up` as is left of it."""
        rows, rank, *_ = self._shapes[layer]
        region = (self._references.regions(number) or {}).get(layer) or Region(range(rows), range(rank))
        return region, self._references.part(number, layer, region).flatten(1)

    def _likeliest(self, layer: str, readings: list[Tensor]) -> int:
        """Which reading is most like the run's. Weights may add only noise, and an adapter be a decoy."""
        (region, latest), rank = self._held(self._models[-1], layer), self._shapes[layer][1]
        likeness = [(region.of(each[:, -rank:]) * latest).sum() / (each.norm() + 1e-30) for each in readings]
        return int(torch.stack(likeness).nan_to_num(0, 0, 0).argmax())


def _differences(merged: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """What was added to the frozen weights: with any scaling of rows and columns divided out, and as it is.

    An adapter that is as large as the weights, as OLoRA's is, would itself be taken for a scaling.
    """
    # A new tensor of this size costs more than the arithmetic on it, so one is used for all the steps.
    kept = base if merged.all() else base * (merged != 0)  # a zero was pruned
    work = kept.square()
    of_rows, of_columns = work.sum(1), work.sum(0)
    torch.mul(merged, kept, out=work)

    def undoing(slopes: Tensor) -> Tensor:
        return 1 / torch.where(slopes.abs() > LEAST_SLOPE, slopes, 1)

    rows = undoing(work.sum(1) / of_rows)
    columns = undoing(rows @ work / of_columns)
    rows = rows * undoing(rows * (work @ columns) / of_rows)
    return torch.mul(merged, rows[:, None], out=work).mul_(columns).sub_(kept), merged - kept
