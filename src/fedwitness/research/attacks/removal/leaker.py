"""What a leaker has besides its copies."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fedwitness.data import as_inputs
from fedwitness.errors import InputError
from fedwitness.models.evaluation import device_of, evaluating
from fedwitness.models.layers import matrices_of
from fedwitness.models.watching import watching
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name


@dataclass(frozen=True)
class Outline:
    """The names of a copy's tensors, which is all that an attack on the weights alone needs."""

    matrices: Sequence[str]
    parameters: Sequence[str]
    head: str | None  # the matrix of the last layer
    seed: int = 0

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


@dataclass(frozen=True, eq=False)
class Leaker:
    """`model` gives the architecture and the device, and is never changed."""

    model: nn.Module
    x: Tensor
    y: Tensor
    training: TrainingSettings
    seed: int = 0

    def holding(self, state: State) -> nn.Module:
        """A new model with these weights, at whatever widths they have. None of it is frozen."""
        model = copy.deepcopy(self.model).requires_grad_(True)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = state[name].to(tensor, copy=True)
        return model.eval()

    def inputs(self, count: int) -> Tensor:
        """A sample of its data, as the model sees it."""
        rows = torch.randperm(len(self.x), generator=self.generator())[:count]
        return as_inputs(self.x[rows].to(device_of(self.model)))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    @cached_property
    def outline(self) -> Outline:
        usual = [*map(weight_name, self._usual_layers)]
        others = [each.tensor for each in matrices_of(self.model).values() if each.tensor not in usual]
        parameters = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        return Outline([*others, *usual], parameters, next(reversed(usual), None), self.seed)

    @property
    def layers(self) -> list[str]:
        """The plain linear and convolutional layers, in the order in which they run."""
        if not self._usual_layers:
            raise InputError("This attack works on plain Linear and Conv2d layers, and the model has none.")
        return self._usual_layers

    @cached_property
    def _usual_layers(self) -> list[str]:
        names = [name for name, layer in self.model.named_modules() if is_plain(layer)]
        with evaluating(self.model), watching(self.model, names) as seen:
            self.model(self.inputs(2))
        return list(seen)


def is_plain(layer: nn.Module | None) -> bool:
    """Whether the layer is a Linear or Conv2d whose weight is real, and is stored as it is used."""
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return False
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim in (2, 4)  # a complex one is held with a further axis
