"""Reading a suspect against a weighted sum of the run's models. Nothing here sees a code.

A mean of copies is such a sum, and against any one model the rounds' noise drowns its codes. A suspect that
keeps only a part of its change since the start is near one too, though the nearest model may be the start.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import size_in_bytes
from fedwitness.verification.references import CACHED_BYTES, References
from fedwitness.verification.statistics.residual import read_layer, read_layer_span, unscaled
from fedwitness.verification.statistics.scoring import LayerReading, Reading

FEWEST_MODELS, MOST_MODELS = 2, 256  # the latest that the cache holds, within these limits
SAMPLED_VALUES = 1 << 16  # many times the models, so that each one's weight is found to about a thousandth
RIDGE = 1e-9  # of the models' mean square change: a round that moved nothing makes two of them equal


class Blend:
    """The least-squares fit of the suspect's change since the start to that of some models, oldest first."""

    def __init__(
        self,
        evidence: Evidence,
        references: References,
        theirs: Mapping[str, Tensor],
        nearest: int,
        models: Sequence[int],
    ) -> None:
        self._evidence, self._references, self._theirs, self._models = evidence, references, theirs, models
        self._windows = {layer: evidence.patchwork.regions[layer][0] for layer in theirs}
        # An odd stride, so that the sample does not keep to a few columns.
        stride = sum(each.numel() for each in theirs.values()) // SAMPLED_VALUES | 1

        def sample(of: Callable[[str], Tensor]) -> Tensor:
            return torch.cat([of(layer).flatten()[::stride] for layer in theirs]).double()

        def model(number: int) -> Tensor:
            return sample(lambda layer: self._part(number, layer))

        start, present = model(0), sample(theirs.__getitem__) != 0  # a zero was pruned
        suspect = sample(lambda layer: unscaled(theirs[layer], self._part(nearest, layer)))
        changes = torch.stack([(model(number) - start) * present for number in models])
        self._gram, self._products = changes @ changes.T, changes @ (suspect - start)
        self._gram.diagonal().add_(RIDGE * self._gram.diagonal().mean() + 1e-300)
        weights = self._weights(len(models))
        # The latest models with a large part in the suspect. A copy's next model can have one too.
        self.newest = [models[at] for at in (weights >= weights.max() / 2).nonzero()[-2:, 0].tolist()]

    @classmethod
    def fit(
        cls, evidence: Evidence, references: References, theirs: Mapping[str, Tensor], nearest: int
    ) -> Self | None:
        """`theirs` are the suspect's aligned layers. None if the models that it takes are pruned or lost."""
        count = min(max(CACHED_BYTES // size_in_bytes(evidence.blank) - 1, FEWEST_MODELS), MOST_MODELS)
        models = [n for n in range(1, references.last + 1)[-count:] if references.whole(n)]
        if not (theirs and models and references.whole(0)):
            return None
        return cls(evidence, references, theirs, references.whole_near(nearest)[0], models)

    def readings(self, number: int) -> Iterator[Reading]:
        """For the copies of that model: against the sum, and in the span of the suspect's change."""
        amplitudes, sums = self._evidence.amplitudes[number], self._sums(number)

        def against_sum(layer: str) -> Tensor:
            return read_layer(self._theirs[layer], sums[layer], amplitudes[layer])[0]

        def of_change(layer: str) -> Tensor:
            theirs, start = unscaled(self._theirs[layer], sums[layer]), self._part(0, layer)
            return read_layer_span(theirs - start, self._part(number, layer) - start, amplitudes[layer])[0]

        shapes = self._evidence.carrier_shapes
        for read in against_sum, of_change:
            yield {n: LayerReading.of(window, read(n), shapes[n]) for n, window in self._windows.items()}

    def _sums(self, last: int) -> dict[str, Tensor]:
        """The fit without the models after `last`, since those may know something of its copies' codes."""
        weights = self._weights(self._models.index(last) + 1).tolist()
        sums = {layer: (1 - sum(weights)) * self._part(0, layer) for layer in self._theirs}
        for number, weight in zip(self._models, weights, strict=False):
            for layer, total in sums.items():
                total += weight * self._part(number, layer)
        return sums

    def _weights(self, count: int) -> Tensor:
        return torch.linalg.solve(self._gram[:count, :count], self._products[:count]).nan_to_num(0, 0, 0)

    def _part(self, number: int, layer: str) -> Tensor:
        return self._references.part(number, layer, self._windows[layer]).reshape(self._theirs[layer].shape)
