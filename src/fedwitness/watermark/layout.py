"""Where a model carries its mark. `ledger verify` gives it NumPy's arrays, so it does without torch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedwitness.models.kinds import ADAPTER, DENSE, TABLE, TRANSPOSED, VEIL, Adapter, LayerKind

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Which layers carry the mark. A layer is one weight matrix, under its module's name or else its own."""

    layers: tuple[str, ...]  # all, frozen ones too, in the order in which they run; then those that did not
    carriers: tuple[str, ...]  # those that carry the per-copy code
    head: str
    feature_layer: str | None  # carries the triggers, if the model is a classifier with one
    features: int  # the decoder's input width
    classes: int
    stored_as: dict[str, str] = field(default_factory=dict)  # where a layer's tensor is not LAYER.weight
    transposed: tuple[str, ...] = ()  # stored with a column for each output unit
    tables: tuple[str, ...] = ()  # embeddings, with a row for each token
    stacked: tuple[str, ...] = ()  # several matrices in one tensor, such as experts: read one below another
    adapters: dict[str, Adapter] = field(default_factory=dict)  # frozen layers, coded in their adapter's `up`
    # The modules that hold adapters' `down`. It gets noise that is never read: training writes the code of
    # `up` into its update, which others would otherwise see sharply.
    veils: tuple[str, ...] = ()
    exposed: tuple[str, ...] = ()  # beside the head, the carriers whose whole code training can reveal
    occasional: tuple[str, ...] = ()  # carriers that only some inputs reach, such as experts
    white: tuple[str, ...] = ()  # beside the narrow ones, the carriers whose code avoids no direction
    marked_share: float = 1.0  # of the trained weights; format 1 does not say
    unmarked: tuple[str, ...] = ()  # the largest trained tensors without the mark

    @property
    def changed(self) -> tuple[str, ...]:
        """The layers to which each copy adds values of its own."""
        return (*self.carriers, *self.veils)

    @property
    def only_head_is_coded(self) -> bool:
        """Whether the head is the one carrier. The feature layer may still hold triggers."""
        return self.carriers == (self.head,)

    @property
    def only_head_is_marked(self) -> bool:
        """Whether a copy differs from its model in the head alone, with no triggers before it."""
        return self.only_head_is_coded and self.feature_layer is None

    def kind(self, layer: str) -> LayerKind:
        """The kind of the tensor that holds the layer's code."""
        if layer in self.adapters:
            return ADAPTER
        if layer in self.veils:
            return VEIL
        if layer in self.transposed:
            return TRANSPOSED
        return TABLE if layer in self.tables else DENSE

    def is_white(self, layer: str) -> bool:
        """Whether the layer's code is added as it is, so that marking it needs only its amplitude."""
        return self.kind(layer).narrow or layer in self.white

    def weight(self, layer: str) -> str:
        """The name of the layer's own weight."""
        return self.stored_as.get(layer) or weight_name(layer)

    def coded(self, layer: str) -> str:
        """The name of the tensor that holds the layer's code."""
        return self.adapters[layer].up if layer in self.adapters else self.weight(layer)

    def upright(self, layer: str, weight: Tensor) -> Tensor:
        """The layer's own weight with a row for each output unit."""
        if layer not in self.stacked:
            return weight.swapaxes(0, 1) if layer in self.transposed else weight
        matrices = weight.swapaxes(-2, -1) if layer in self.transposed else weight
        return matrices.reshape(-1, matrices.shape[-1])

    def as_coded(self, layer: str, tensor: Tensor) -> Tensor:
        """The coded tensor with its values in the code's order."""
        adapter = self.adapters.get(layer)
        return adapter.as_coded(tensor) if adapter else self.upright(layer, tensor)

    def as_stored(self, layer: str, coded: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `as_coded`, for a tensor of that shape. A stack that is coded itself is never transposed."""
        if adapter := self.adapters.get(layer):
            return adapter.as_stored(coded, shape)
        return coded.reshape(shape) if layer in self.stacked else self.upright(layer, coded)

    def carrier(self, layer: str, state: Mapping[str, Tensor]) -> Tensor:
        """The layer's coded tensor in `state`, with its values in the code's order."""
        return self.as_coded(layer, state[self.coded(layer)])

    def down(self, layer: str, state: Mapping[str, Tensor]) -> Tensor | None:
        """The factor that the layer's coded tensor is multiplied by, as stored, if it is an adapter's."""
        if not (adapter := self.adapters.get(layer)):
            return None
        down = state[adapter.down]
        return down * state[adapter.diagonal][:, None] if adapter.diagonal else down

    def as_product(self, layer: str, change: Tensor) -> Tensor:
        """An upright change to an adapted layer, arranged as `up @ down` is: (blocks, rows, width)."""
        adapter = self.adapters[layer]
        blocks = change.reshape(adapter.blocks, len(change) // adapter.blocks, -1)
        # A table's rows are the columns of B @ A.
        return blocks.swapaxes(1, 2) if adapter.flipped != (layer in self.tables) else blocks


def family_of(layer: str) -> str:
    """The layer's name without its numbers, which it shares with its like in other blocks and experts."""
    return re.sub(r"\d+", "#", layer)


def weight_name(layer: str) -> str:
    """The usual name of a module's weight in the state_dict."""
    return f"{layer}.weight" if layer else "weight"
