"""A model's layers as matrices with a row for each output unit, however they are stored."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor

from fedwitness.models.adapters import merged_name, survives_merging
from fedwitness.tensors import State
from fedwitness.verification.loading import LowRank
from fedwitness.verification.statistics.residual import without_spike
from fedwitness.verification.whitebox.levelling import is_skewed, levelled
from fedwitness.watermark.layout import Layout

NEARBY_TENSORS = 3  # after a weight come its bias, and its normalisation's scale and shift


def plain_name(layout: Layout, name: str) -> str:
    """The tensor's name once the adapters are merged, which is how suspects are read."""
    return merged_name(name) if layout.adapters else name


def plain_state(layout: Layout, whole: State) -> State:
    """The model's tensors under their merged names, without the adapters' own."""
    return {plain_name(layout, n): t for n, t in whole.items() if not layout.adapters or survives_merging(n)}


class Matrices(Mapping[str, Tensor]):
    """A model's weight matrices by layer, each read from `state` when it is asked for.

    `changes` are a suspect's own adapters. They are merged into its weights, or else into those of `start`.
    The changes of a run's adapted layers are left to `adapters.py`, unless their weight is skewed.
    `despike` is for suspects: it takes out extreme scales, and the triggers' edit.
    """

    def __init__(
        self,
        layout: Layout,
        state: Mapping[str, Tensor],
        changes: Mapping[str, LowRank] | None = None,
        start: Mapping[str, Tensor] | None = None,
        despike: bool = False,
    ) -> None:
        self._layout, self._state, self._start, self._despike = layout, state, start or {}, despike
        self._names = {layer: plain_name(layout, layout.weight(layer)) for layer in layout.layers}
        self._changes = {
            layer: changes[name] for layer, name in self._names.items() if changes and name in changes
        }
        merged = self._changes.keys() - layout.adapters.keys()
        self._layers = dict.fromkeys(
            layer for layer, name in self._names.items() if name in state or layer in merged
        )

    def __getitem__(self, layer: str) -> Tensor:
        name = self._names[layer]
        weight = self._layout.upright(layer, (self._state if name in self._state else self._start)[name])
        change = self._changes.get(layer)
        multiplies = change and change.up.shape[1] == len(change.down)  # not so a block-diagonal factor
        if change and multiplies and (layer not in self._layout.adapters or is_skewed(weight)):
            product = change.up @ change.down
            product = product.T if layer in self._layout.tables else product
            if product.shape == weight.flatten(1).shape:
                weight = (weight + product.view(weight.shape)).nan_to_num(0, 0, 0)
        if not self._despike:
            return weight.float()
        weight = levelled(weight)
        return without_spike(weight) if layer == self._layout.feature_layer else weight

    def __contains__(self, layer: object) -> bool:
        return layer in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def vectors_after(self, layer: str, units: int) -> list[Tensor]:
        """The layer's bias and its normalisation's parameters, as far as the order of the tensors tells."""
        names = iter(self._state)
        following = islice(names, NEARBY_TENSORS) if self._names[layer] in names else ()
        return [t.to(torch.float32) for t in map(self._state.__getitem__, following) if t.shape == (units,)]
