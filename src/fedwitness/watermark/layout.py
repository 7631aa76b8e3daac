"""Where a model carries its mark."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from fedwitness.models.adapters import Adapter
from fedwitness.models.layers import ADAPTER, DENSE, TABLE, TRANSPOSED, VEIL, LayerKind


@dataclass(frozen=True)
class Layout:
    """Which layers carry the mark. A layer is one weight matrix, under its module's name or else its own."""

    layers: tuple[str, ...]  # all, frozen ones too, in the order in which they run
    carriers: tuple[str, ...]  # those that carry the per-copy code
    head: str
    feature_layer: str | None  # carries the triggers, if the model is a classifier with one
    features: int  # the decoder's input width
    classes: int
    stored_as: dict[str, str] = field(default_factory=dict)  # where a layer's tensor is not LAYER.weight
    transposed: tuple[str, ...] = ()  # stored with a column for each output unit
    tables: tuple[str, ...] = ()  # embeddings, with a row for each token
    adapters: dict[str, Adapter] = field(default_factory=dict)  # frozen layers, coded in their adapter's `up`
    # The modules that hold adapters' `down`. It gets noise that is never read: training writes the code of
    # `up` into its update, which others would otherwise see sharply.
    veils: tuple[str, ...] = ()
    exposed: tuple[str, ...] = ()  # beside the head, the carriers whose whole code training can reveal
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

    def weight(self, layer: str) -> str:
        """The name of the layer's own weight."""
        return self.stored_as.get(layer) or weight_name(layer)

    def coded(self, layer: str) -> str:
        """The name of the tensor that holds the layer's code."""
        return self.adapters[layer].up if layer in self.adapters else self.weight(layer)

    def upright(self, layer: str, weight: Tensor) -> Tensor:
        """A view of the layer's own weight with a row for each output unit, or the way back."""
        return weight.transpose(0, 1) if layer in self.transposed else weight

    def as_coded(self, layer: str, tensor: Tensor) -> Tensor:
        """A view of the coded tensor with its values in the code's order, or the way back."""
        return tensor.transpose(0, 1) if self.kind(layer).transposed else tensor

    def carrier(self, layer: str, state: Mapping[str, Tensor]) -> Tensor:
        """The layer's coded tensor in `state`, with its values in the code's order."""
        return self.as_coded(layer, state[self.coded(layer)])

    def down(self, layer: str, state: Mapping[str, Tensor]) -> Tensor | None:
        """The factor that the layer's coded tensor is multiplied by, if it is an adapter's."""
        return state[self.adapters[layer].down] if layer in self.adapters else None


def weight_name(layer: str) -> str:
    """The usual name of a module's weight in the state_dict."""
    return f"{layer}.weight" if layer else "weight"
