"""The victim's local training, repeated by an attacker in a form that can be differentiated."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from fedwitness.data import as_inputs
from fedwitness.models.evaluation import device_of
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State, trainable_names

MOST_STEPS = 32  # the graph of every step is kept, so longer training is rehearsed in longer strides
KINK_WIDTH = 0.1  # of the spread of a layer's outputs: about as far as a mark moves them
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8  # torch's defaults, which clients use


class _SmoothKink(torch.autograd.Function):
    """ReLU, whose second derivative shows that a mark can switch a unit on or off."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        return inputs.clamp(min=0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (inputs,) = context.saved_tensors
        smooth = torch.sigmoid(inputs / (KINK_WIDTH * inputs.detach().std() + 1e-12))
        return gradient * ((inputs > 0) + smooth - smooth.detach())


@dataclass(frozen=True)
class Rehearsal:
    """Repeats the training of a victim with `examples` examples, on the like data that `leaker` holds."""

    leaker: Leaker
    examples: int

    def update(self, start: State, order: int = 0, model: nn.Module | None = None) -> State:
        """What training adds to each parameter. It is differentiable if `start` requires gradients."""
        training, model = self.leaker.training, model or self.model()
        graph = any(tensor.requires_grad for tensor in start.values())
        names = trainable_names(model)
        weights = {
            n: start[n] if start[n].requires_grad else start[n].clone().requires_grad_() for n in names
        }
        buffers = {name: tensor.clone() for name, tensor in start.items() if name not in weights}
        first, second = ({name: torch.zeros_like(start[name]) for name in names} for _ in range(2))
        rate = training.lr * self.steps / min(self.steps, MOST_STEPS)
        for step, (x, y) in enumerate(self._batches(order), start=1):
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
                loss = cross_entropy(functional_call(model, weights | buffers, x), y)
            slopes = torch.autograd.grad(
                loss, [*weights.values()], create_graph=graph, materialize_grads=True
            )
            for name, slope in zip(names, slopes, strict=True):
                slope = slope + training.weight_decay * weights[name]
                if training.optimizer == "adam":
                    first[name] = torch.lerp(slope, first[name], ADAM_BETAS[0])
                    second[name] = torch.lerp(slope.detach() ** 2, second[name], ADAM_BETAS[1])
                    size = (second[name] / (1 - ADAM_BETAS[1] ** step)).sqrt() + ADAM_EPSILON
                    move = first[name] / (1 - ADAM_BETAS[0] ** step) / size
                else:
                    move = first[name] = training.momentum * first[name] + slope
                weights[name] = weights[name] - rate * move
        moved = {name: weights[name] - start[name] for name in names}
        return moved if graph else {name: tensor.detach() for name, tensor in moved.items()}

    def correlation(self, start: State, earlier: str, later: str, order: int) -> tuple[State, Tensor]:
        """The update, and the sum over training of `later`'s output gradients times `earlier`'s inputs.

        The update of `earlier` is about minus the transposed weight of `later` times that sum.
        """
        model, fed, terms = self.model(), list[Tensor](), []

        def keep(_: nn.Module, __: object, output: Tensor) -> None:
            inputs = fed.pop()
            while inputs.ndim > output.ndim:  # positions were pooled between the two layers
                inputs = inputs.mean(1)
            inputs = inputs.flatten(0, -2)
            output.register_hook(lambda slope: terms.append(slope.detach().flatten(0, -2).T @ inputs))

        with ExitStack() as hooks:
            before, after = model.get_submodule(earlier), model.get_submodule(later)
            hooks.enter_context(before.register_forward_pre_hook(lambda _, x: fed.append(x[0].detach())))
            hooks.enter_context(after.register_forward_hook(keep))
            update = self.update(start, order, model)
        momentum = self.leaker.training.momentum  # it goes on applying an early gradient
        weighted = [term * (1 - momentum ** (len(terms) - at)) for at, term in enumerate(terms)]
        return update, torch.stack(weighted).sum(0)

    def model(self) -> nn.Module:
        """A copy of the model in training mode, whose ReLUs have a second derivative."""
        model = copy.deepcopy(self.leaker.model).train()
        for layer in model.modules():
            if isinstance(layer, nn.ReLU):
                layer.forward = _SmoothKink.apply  # type: ignore[method-assign]
        return model

    @property
    def steps(self) -> int:
        """The number of steps that the victim trains for in a round."""
        training = self.leaker.training
        return training.steps or training.epochs * math.ceil(self.examples / training.batch_size)

    def _batches(self, order: int) -> Iterator[tuple[Tensor, Tensor]]:
        leaker, device = self.leaker, device_of(self.leaker.model)
        size, steps = leaker.training.batch_size, min(self.steps, MOST_STEPS)
        shuffled = torch.randperm(len(leaker.y), generator=torch.Generator().manual_seed(leaker.seed + order))
        for rows in shuffled.repeat(math.ceil(size * steps / len(shuffled)))[: size * steps].split(size):
            yield as_inputs(leaker.x[rows].to(device)), leaker.y[rows].to(device, torch.int64)
