"""One forward pass, watched operation by operation. Hooks would miss weights that a parent module uses."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fedwitness.models.outputs import tensors_in

LOOKUPS = (nn.functional.embedding, nn.functional.embedding_bag)
PRODUCTS = (torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
PICKS = (
    Tensor.__getitem__,
    Tensor.index_select,
    torch.index_select,
    Tensor.masked_select,
    torch.masked_select,
)


class Dataflow(TorchFunctionMode):
    """Records how data reaches `weights`, by layer, while the model runs on `inputs` within it.

    The layers `unknown` may only scale or shift what they are given, so they hide no layer before them.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], inputs: Iterable[Tensor], unknown: Collection[str]
    ) -> None:
        super().__init__()
        self.rows: dict[str, int] = {}  # that each layer first gave, in the order in which they met the data
        self.values = 0  # that those layers gave
        self.lookups: list[tuple[Tensor, int]] = []  # each table's indices, and its number of rows
        self.on_the_right: set[str] = set()  # the layers that the data multiplies as they are: x @ weight
        self.followed: set[str] = set()  # those whose outputs reach a later layer
        self._weights, self._unknown = weights, set(unknown)
        self._made_of: Any = WeakTensorKeyDictionary()  # for what comes from weights alone: their layers
        self._last: Any = WeakTensorKeyDictionary()  # for what comes from the data: the latest layers it met
        self._picked: Any = WeakTensorKeyDictionary()  # what the data has chosen parts of since then
        for layer, weight in weights.items():
            self._made_of[weight] = (*self._made_of.get(weight, ()), layer)
        for each in inputs:
            self._last[each] = ()

    def last_layers(self, outputs: Sequence[Tensor]) -> set[str]:
        """The layers with no other between them and one of `outputs`."""
        return {layer for each in outputs for layer in self._last.get(each, ())}

    def is_picked(self, output: Tensor) -> bool:
        """Whether the data chose among the last layer's outputs, as a detector's threshold does."""
        return output in self._picked

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = list(tensors_in([args, kwargs])), list(tensors_in(result))
        if func in LOOKUPS:
            self.lookups.append((given[0], len(given[1])))
        if func is Tensor.__setitem__:
            made = given[:1]
        layers = tuple(dict.fromkeys(layer for each in given for layer in self._made_of.get(each, ())))
        if not any(each in self._last for each in given):
            self._made_of.update((each, layers) for each in made if layers)
            return result
        last = {layer for each in given for layer in self._last.get(each, ())}
        picks = func in PICKS and any(each in self._last for each in given[1:])
        picks |= any(each in self._picked for each in given)
        if layers and made:
            self.rows |= {layer: [*made[0].shape, 1][0] for layer in layers if layer not in self.rows}
            self.values += made[0].numel()
            self.on_the_right |= {n for n in layers if func in PRODUCTS and given[-1] is self._weights[n]}
            if not self._unknown.issuperset(layers):
                self.followed |= last
                last, picks = set(), False
        for each in made:
            has_gradient = func is not Tensor.detach and (each.is_floating_point() or each.is_complex())
            self._last[each] = (*last.difference(layers), *layers) if has_gradient else ()
            if picks:
                self._picked[each] = True
        return result
