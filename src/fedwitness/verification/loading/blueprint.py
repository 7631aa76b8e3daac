"""What the run's own state_dict tells about the model that a suspect should hold."""

import itertools
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from fedwitness.tensors import State
from fedwitness.verification.loading.layers import Layer, layers_of
from fedwitness.verification.loading.pairing import grouped


class Blueprint:
    def __init__(self, template: Mapping[str, Tensor]) -> None:
        self.tensors: State = {name: tensor.detach().cpu() for name, tensor in template.items()}
        self.required: State = {n: t for n, t in self.tensors.items() if t.is_floating_point() and t.numel()}
        self.layers = layers_of(self.required)
        self.matrices = [layer for layer in self.layers if layer.has_matrix]
        self.leaves = {leaf for layer in self.layers for leaf in layer.tensors}

    @cached_property
    def feeders(self) -> dict[Layer, Layer]:
        """For each BatchNorm, the layer that it can be fused into: the nearest before it of its width."""
        feeders = {}
        before: list[Layer] = []
        for is_batch_norm, run in itertools.groupby(self.layers, lambda layer: layer.is_batch_norm):
            if not is_batch_norm:
                before = [layer for layer in run if layer.has_matrix]
                continue
            for norm in reversed(list(run)):
                width = len(norm.tensors["running_var"])
                if fitting := [layer for layer in before if len(layer.tensors["weight"]) == width]:
                    feeders[norm] = fitting[-1]
                    before.remove(fitting[-1])
        return feeders

    @cached_property
    def twins(self) -> dict[str, list[str]]:
        """For each tied tensor, all its names. Equal values show a tie, unless they are one constant."""
        varied = [name for name, tensor in self.required.items() if tensor.min() < tensor.max()]
        alike = grouped(varied, lambda name: tuple(self.required[name].flatten()[:16].tolist()))
        ties = {
            name: [other for other in names if torch.equal(self.required[name], self.required[other])]
            for names in alike.values()
            if len(names) > 1
            for name in names
        }
        return {name: names for name, names in ties.items() if len(names) > 1}

    @cached_property
    def input_layer(self) -> Layer | None:
        """The first weight layer, unless its width suggests that another layer feeds it."""
        if not self.matrices:
            return None
        first, *others = (layer.tensors["weight"] for layer in self.matrices)
        width = first.shape[1]
        fed = any(width == len(w) > 4 or (w.ndim > first.ndim and width % len(w) == 0) for w in others)
        return None if fed else self.matrices[0]
