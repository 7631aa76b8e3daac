"""What the run's own state_dict tells about the model that a suspect should hold."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from fedwitness.verification.loading.encodings import plain_template
from fedwitness.verification.loading.layers import Layer, alone, is_matrix, layers_of, value_distance
from fedwitness.verification.loading.pairing import grouped
from fedwitness.verification.loading.stored import Stored, Tensors

_TIE_SAMPLE = 64  # values that two tensors must share before they are compared whole; few are all zero
_COLOURS = 4  # an image has at most this many channels, so so narrow an input is not another layer's output


class Blueprint:
    """The run's layers and shapes. It keeps no values, since the template may be lazy."""

    def __init__(self, template: Mapping[str, Tensor]) -> None:
        self.own: Tensors = {}  # under the template's own names
        self._samples: dict[str, tuple[float, ...]] = {}
        for name in template:
            self._describe(name, template)
        # Suspects are matched against these plain weights, whatever way the template stores them.
        self.tensors, self.plain_names = plain_template(self.own)
        self.required = {n: t for n, t in self.tensors.items() if t.dtype.is_floating_point and t.size}
        self.matrices = {name: alone(name, t) for name, t in self.required.items() if is_matrix(name, t)}
        self.layers = layers_of(self.required)
        self.leaves = {leaf for layer in self.layers for leaf in layer.tensors}

    def _describe(self, name: str, template: Mapping[str, Tensor]) -> None:
        tensor = template[name].detach()
        self.own[name] = Stored(tuple(tensor.shape), tensor.dtype, lambda: template[name].detach().cpu())
        if tensor.is_floating_point():
            self._samples[name] = tuple(tensor.flatten()[:: tensor.numel() // _TIE_SAMPLE | 1].tolist())

    @cached_property
    def own_names(self) -> dict[str, str]:
        """The template's name for each plain weight. Under weight normalisation, that of the direction."""
        return {plain.name: own for own, plain in self.plain_names.items() if not plain.factor}

    @cached_property
    def trunks(self) -> list[str]:
        """The root, and the modules with most of the matrices: a backbone is often saved without its name."""
        held: Counter[str] = Counter()
        for name in self.matrices:
            while name := name.rpartition(".")[0]:
                held[name] += 1
        return ["", *(name for name, count in held.items() if count > 1 and 2 * count > len(self.matrices))]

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
                width = norm.tensors["running_var"].size
                if fitting := [layer for layer in before if layer.tensors["weight"].shape[0] == width]:
                    feeders[norm] = fitting[-1]
                    before.remove(fitting[-1])
        return feeders

    @cached_property
    def twins(self) -> dict[str, list[str]]:
        """For each tied tensor, all its names. Equal values show a tie, unless they are one constant."""
        samples = {
            self.plain_names[own].name: (self.own[own].shape, sample)
            for own, sample in self._samples.items()
            if len(set(sample)) > 1 and not self.plain_names[own].factor
        }
        ties: dict[str, list[str]] = {}
        for first, *others in grouped(samples, samples.get).values():
            tensor = self.required[first]
            if same := [other for other in others if torch.equal(tensor.read(), self.required[other].read())]:
                ties |= {name: [first, *same] for name in (first, *same)}
        return ties

    def is_repeat(self, name: str) -> bool:
        """Whether this is a further name of a tied tensor."""
        return self.twins.get(name, [name])[0] != name

    @cached_property
    def input_weight(self) -> str | None:
        """The first layer's weight, unless its width suggests that another layer feeds it."""
        names = [name for name in self.matrices if name.rpartition(".")[2] == "weight"]
        if not names:
            return None
        first, *others = (self.required[name].shape for name in names)
        width = first[1]
        fed = any(width == s[0] > _COLOURS or (len(s) > len(first) and width % s[0] == 0) for s in others)
        return None if fed else names[0]

    def distance_to_nearest(self, tensor: Stored) -> float:
        """The `value_distance` from a tensor to the run's matrix that it is most like."""
        theirs = alone("", tensor)
        return min((value_distance(ours, theirs) for ours in self.matrices.values()), default=math.inf)
