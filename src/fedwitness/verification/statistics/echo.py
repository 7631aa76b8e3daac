"""The echo: a copy's code standing, as it is, in later unmarked models.

Weight decay puts it there, and so does a client that sends back part of a copy. It is measured with the key.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fedwitness.evidence.entries import Copy
from fedwitness.evidence.patches import Region
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.references import References
from fedwitness.verification.statistics.residual import as_blocks
from fedwitness.verification.statistics.scoring import Codes, LayerReading, Reading, view_scores

# A suspect and a later model are filtered apart, so the same model can score a few percent higher as one.
FILTER_MARGIN = 1.25
# An echo this far beyond a copy's mu is no chance: the theorem gives it three in ten thousand at most.
BEYOND_MU = 4.0


class Echo:
    """Measures copies' codes in a run's later models."""

    def __init__(self, evidence: Evidence, references: References, codes: Codes) -> None:
        self._evidence, self._references, self._codes = evidence, references, codes
        # One suspect needs three later models for each round that it resembles.
        self._drift = lru_cache(6 * len(evidence.marked_layout.carriers))(self._read_drift)

    def scores(self, copies: Sequence[Copy], reading: Reading, later: Sequence[int]) -> Tensor:
        """For each of one model's `copies`, its highest score, of either sign, in those later models."""
        drifts = (self.drift(copies[0].model, number, reading)[0] for number in later)
        found = [view_scores(self._codes, copies, drift).abs().amax(1) for drift in drifts]
        return torch.stack([*found, torch.zeros(len(copies), dtype=torch.float64)]).amax(0)

    def drift(self, model: int, later: int, reading: Reading) -> tuple[Reading, dict[str, float]]:
        """The later model, read where the suspect was, and each layer's energy of a mark behind that filter.

        Raises EvidenceError if a model is lost.
        """
        shapes = self._evidence.carrier_shapes
        read = {n: self._drift(model, later, n, layer.region(shapes[n])) for n, layer in reading.items()}
        return {n: layer for n, (layer, _) in read.items()}, {n: energy for n, (_, energy) in read.items()}

    def _read_drift(self, model: int, later: int, layer: str, region: Region) -> tuple[LayerReading, float]:
        theirs = as_blocks(self._references.part(later, layer, region))
        return self._references.compare(theirs, model, layer, region)
