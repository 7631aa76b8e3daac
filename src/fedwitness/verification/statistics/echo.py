"""The echo: a copy's code standing, as it is, in later unmarked models.

Weight decay puts it there, and so does a client that sends back part of its copy. It can expose a whole
layer, so it is not estimated but measured, with the key.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import State
from fedwitness.verification.statistics.residual import read_layer
from fedwitness.verification.statistics.scoring import LayerReading, Reading, by_view, lengths, products

# An echo is measured with an error of 1, in scores. Chance hides this much once in a billion times.
HIDDEN_ECHO = 6.0
# A suspect and a later model are filtered apart, so the same model can score a few percent higher as one.
FILTER_MARGIN = 1.25


class Echo:
    def __init__(self, evidence: Evidence, weights: Callable[[int], State]) -> None:
        self._evidence, self._weights = evidence, weights
        # One suspect needs three later models for each round that it resembles.
        self._drift = lru_cache(6 * len(evidence.scheme.layout.carriers))(self._read_drift)

    def measure(
        self, copies: Sequence[Copy], reading: Reading, nearest: int, clear_views: Mapping[str, float]
    ) -> Tensor:
        """For each of one model's `copies` and each view, the most that its echo could have scored.

        `clear_views` is, for each layer, the number of later copies whose marks can be averaged away.
        """
        model, last = copies[0].model, self._evidence.latest.model
        sizes = by_view(torch.tensor([len(layer.vector) for layer in reading.values()]))
        worst = torch.zeros(len(copies), len(sizes), dtype=torch.float64)
        for later in {each for each in (model + 1, nearest, last) if model < each <= last}:
            read = {name: self._drift(model, later, name, layer.rows) for name, layer in reading.items()}
            drift = {name: layer for name, (layer, _) in read.items()}
            echoes = products(self._evidence.keys, copies, drift)
            # Clients can cancel all else that moved the model, but not the marks on their own copies.
            noise = torch.stack([layer.vector.double().norm() for layer in drift.values()])
            blur = noise.new_tensor([energy / clear_views[name] for name, (_, energy) in read.items()])
            clear = (echoes.abs() + HIDDEN_ECHO * noise).square() / blur.clamp(min=1e-300)
            by_clients = by_view(1 / (1 / clear + 1 / sizes[: len(reading)])).sqrt()
            # A suspect that descends from an unmarked later model holds the echo with no mark on top.
            shared = torch.stack([drift[n].vector.double() @ reading[n].vector.double() for n in reading])
            cosine = by_view(shared) / lengths(drift) / lengths(reading)
            inherited = FILTER_MARGIN * (cosine * by_view(echoes) / lengths(drift)).abs()
            worst = torch.maximum(worst, torch.maximum(by_clients, inherited).nan_to_num(0))
        return worst

    def _read_drift(self, model: int, later: int, layer: str, rows: range) -> tuple[LayerReading, float]:
        """The later model, read as a suspect would be, and the energy of a mark behind the same filter."""
        layout, amplitude = self._evidence.scheme.layout, self._evidence.amplitudes[model][layer]
        carriers = (layout.carrier(layer, self._weights(number)) for number in (later, model))
        theirs, ours = (
            torch.atleast_3d(each[rows.start : rows.stop].float()).flatten(2) for each in carriers
        )
        vector, mark_energy = read_layer(theirs, ours, amplitude, layer not in layout.adapters)
        return LayerReading(rows, vector), mark_energy
