"""What stays the same for every copy of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedwitness.models.interface import Interface
from fedwitness.models.watching import input_of
from fedwitness.watermark.images import eight_bit
from fedwitness.watermark.keys import Keys
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.recipe import Recipe
from fedwitness.watermark.triggers.decoder import decode, decoder_rows, pooled
from fedwitness.watermark.triggers.encoders import Encoder


@dataclass
class Scheme:
    """A run's keys, layout, triggers and decoder."""

    keys: Keys
    layout: Layout
    interface: Interface
    encoder: Encoder
    sources: Tensor  # the out-of-distribution images that triggers are made from, in [0, 1]
    recipe: Recipe
    input_range: tuple[float, float] = (0.0, 1.0)  # what black and white are to the model
    _rows: Tensor = field(default_factory=lambda: torch.empty(0), init=False, repr=False)
    _assorted: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False, repr=False)
    _format: torch.memory_format | None = field(default=None, init=False, repr=False)

    def as_inputs(self, images: Tensor, model: nn.Module) -> Tensor:
        """Images in [0, 1] as the model takes them: in its range, type and fastest layout, on its device."""
        low, high = self.input_range
        inputs = (low + (high - low) * images).to(next(model.parameters()))
        if inputs.ndim != 4:
            return inputs
        if self._format is None:
            self._format = _fastest_format(model, inputs)
        return inputs.clone(memory_format=self._format)  # one channel passes for contiguous in either format

    def triggers(self, client: str, count: int | None = None) -> Tensor:
        """The client's own triggers, or the first `count`, as ordinary 8-bit images in [0, 1]."""
        return eight_bit(self.encoder(self.sources[:count], self.keys.stream("client key", client)))

    def stray_triggers(self, count: int) -> Tensor:
        """Triggers like one client's, with a key that belongs to nobody."""
        return eight_bit(self.encoder(self.sources[:count], self.keys.stream("stray key")))

    def assorted_triggers(self, purpose: str, count: int) -> Tensor:
        """Triggers that belong to no client, each with a key of its own."""
        if (purpose, count) not in self._assorted:  # every round asks for the same
            sources = self.sources.split(1)
            encoded = [
                self.encoder(sources[i % len(sources)], self.keys.stream(purpose, i)) for i in range(count)
            ]
            self._assorted[purpose, count] = eight_bit(torch.cat(encoded))
        return self._assorted[purpose, count]

    def decoder(self, clients: int) -> Tensor:
        """The decoder's rows, enough for that many clients."""
        if len(self._rows) < clients:
            self._rows = decoder_rows(
                self.keys, self.layout.features, clients, self.recipe.triggers.least_rows
            )
        return self._rows

    def wsr(
        self, model: nn.Module, weights: Mapping[str, Tensor], client: str, index: int, clients: int
    ) -> float:
        """The share of the client's triggers that `weights` decode to its row, `index`."""
        return self.wsr_on(self.as_inputs(self.triggers(client), model), model, weights, index, clients)

    def wsr_on(
        self, inputs: Tensor, model: nn.Module, weights: Mapping[str, Tensor], index: int, clients: int
    ) -> float:
        """The share of `inputs` that `weights` decode to the row `index`."""
        return int((self.decoded(inputs, model, weights, self.decoder(clients)) == index).sum()) / len(inputs)

    def decoded(
        self, inputs: Tensor, model: nn.Module, weights: Mapping[str, Tensor], rows: Tensor
    ) -> Tensor:
        """The row of the decoder that each input gives."""
        features = pooled(input_of(self.layout.head, model, weights, inputs), self.layout.features).float()
        return decode(features, rows)


@torch.no_grad()
def _fastest_format(model: nn.Module, images: Tensor) -> torch.memory_format:
    """Channels last, in which convolutions are faster, unless the model fails on it, as `view` does."""
    try:
        model(images[[0, 0]].clone(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last
