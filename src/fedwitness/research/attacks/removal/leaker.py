"""What a leaker has besides its copies."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fedwitness.data import as_inputs
from fedwitness.models.evaluation import device_of, evaluating
from fedwitness.models.watching import watching
from fedwitness.settings.task import TrainingSettings
from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name


@dataclass(frozen=True)
class Outline:
    """The names of a copy's tensors, which is all that an attack on the weights alone needs."""

    matrices: Sequence[str]  # in the order in which they run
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
        matrices = [*map(weight_name, self.layers)]
        parameters = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        return Outline(matrices, parameters, next(reversed(matrices), None), self.seed)

    @cached_property
    def layers(self) -> list[str]:
        """The linear and convolutional layers, in the order in which they run."""
        names = [
            name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
        ]
        with evaluating(self.model), watching(self.model, names) as seen:
            self.model(self.inputs(2))
        return list(seen)
