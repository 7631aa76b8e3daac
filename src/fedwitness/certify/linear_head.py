"""Models in which training moves one linear layer only, and that layer gives the scores."""

import copy
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedwitness.data import as_inputs
from fedwitness.models.evaluation import BATCH_SIZE, device_of, evaluating

PROBES = 16  # random inputs that show how the model is wired; any small batch would do


@dataclass(frozen=True)
class LinearHead:
    """A model's only trained layer, which is linear and gives its scores."""

    model: nn.Module
    name: str

    @classmethod
    def find(cls, model: nn.Module, input_shape: tuple[int, ...]) -> Self | None:
        """Find the head by running the model, since its list of layers does not say how they are wired."""
        trained = {id(p) for p in model.parameters() if p.requires_grad}
        for name, layer in model.named_modules():
            own = {id(p) for p in layer.parameters()}
            if type(layer) is nn.Linear and id(layer.weight) in trained and trained <= own:
                head = cls(model, name)
                return head if head._gives_the_scores(_probes(model, input_shape)) else None
        return None

    @property
    def layer(self) -> nn.Linear:
        layer = self.model.get_submodule(self.name)
        assert isinstance(layer, nn.Linear)
        return layer

    def sees_inputs(self, input_shape: tuple[int, ...]) -> bool:
        """Whether the head's features are the model's inputs themselves."""
        probes = _probes(self.model, input_shape)
        return torch.equal(self.features(probes), probes.flatten(1))

    def is_steady_in_training(self, input_shape: tuple[int, ...]) -> bool:
        """Whether the features are the same in training. Dropout and batch statistics change them."""
        probes, twin = _probes(self.model, input_shape), type(self)(copy.deepcopy(self.model), self.name)
        twin.model.train()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            calls, _ = twin._run(probes)
        return len(calls) == 1 and torch.equal(calls[0][0], self.features(probes))

    def features(self, inputs: Tensor) -> Tensor:
        with evaluating(self.model):
            return self._run(as_inputs(inputs.to(device_of(self.model))))[0][0][0]

    def scores_and_norms(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Give scores and feature norms in float64. A 1 is appended to features if the bias is trained."""
        weight, bias = self.layer.weight.detach().double(), self.layer.bias
        constant = float(bias is not None and bias.requires_grad)
        scores, norms = [], []
        for batch in inputs.split(BATCH_SIZE):
            features = self.features(batch).double()
            scores.append(features @ weight.T + (0 if bias is None else bias.detach()))
            norms.append((features.square().sum(1) + constant).sqrt())
        return torch.cat(scores), torch.cat(norms)

    def reach(self, inputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Each input's class, and the length of the shortest change of the weights that ends its lead."""
        scores, norms = self.scores_and_norms(inputs)
        best, second = scores.topk(2).values.T
        distance = (best - second) / (math.sqrt(2) * norms.clamp(min=1e-12))
        return scores.argmax(1).cpu().numpy(), distance.nan_to_num(0.0).cpu().numpy()

    def _gives_the_scores(self, probes: Tensor) -> bool:
        twin = type(self)(copy.deepcopy(self.model), self.name)
        with evaluating(twin.model):
            calls, scores = twin._run(probes)
            if len(calls) != 1 or scores is not calls[0][1] or scores.ndim != 2 or scores._version:
                return False
            # Change the head's weights: if the features change too, an earlier layer shares them.
            for parameter in twin.layer.parameters():
                parameter.mul_(-2).add_(1)
            return torch.equal(twin.features(probes), calls[0][0])

    def _run(self, inputs: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        calls: list[tuple[Tensor, Tensor]] = []
        hook = self.layer.register_forward_hook(
            lambda _, given, output: calls.append((given[0], output)), prepend=True
        )
        with hook:
            return calls, self.model(inputs)


def _probes(model: nn.Module, input_shape: tuple[int, ...]) -> Tensor:
    draw = torch.rand if len(input_shape) == 3 else torch.randn
    return draw(PROBES, *input_shape, generator=torch.Generator().manual_seed(0)).to(device_of(model))
