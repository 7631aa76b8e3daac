"""One forward pass, watched operation by operation. Hooks would miss weights that a parent module uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fedwitness.models.outputs import tensors_in

LOOKUPS = (nn.functional.embedding, nn.functional.embedding_bag)


class Dataflow(TorchFunctionMode):
    """Records how data reaches `weights`, by layer, while the model runs on `inputs` within it."""

    def __init__(self, weights: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.order: dict[str, None] = {}  # the layers, by when each first met the data
        self.values = 0  # that those layers gave
        self.lookups: list[tuple[Tensor, int]] = []  # each table's indices, and its number of rows
        self._made_of: Any = WeakTensorKeyDictionary()  # for what comes from weights alone: their layers
        self._last: Any = WeakTensorKeyDictionary()  # for what comes from the data: the latest layers it met
        for layer, weight in weights.items():
            self._made_of[weight] = (*self._made_of.get(weight, ()), layer)
        for each in inputs:
            self._last[each] = ()

    def last_layers(self, outputs: Sequence[Tensor]) -> set[str]:
        """The layers with no other between them and one of `outputs`."""
        return {layer for each in outputs for layer in self._last.get(each, ())}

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
        earlier = [self._last[each] for each in given if each in self._last]
        if earlier and layers and made:
            self.order |= dict.fromkeys(layers)
            self.values += made[0].numel()
        for each in made:
            if earlier:
                self._last[each] = layers or tuple({layer for last in earlier for layer in last})
            elif layers:
                self._made_of[each] = layers
        return result
