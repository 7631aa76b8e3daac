"""Gradients of a model's weights, without forming those of wide linear layers.

Such a layer's gradient is the product of its outputs' gradients and its inputs, which have a row for each
example or token. A large model is run on few of those, so the factors are far smaller than their product.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedwitness.models.products import plain_linears, product
from fedwitness.overrides import overridden

LEAST_SAVING = 2  # times fewer rows in the factors than on either side of the weight, to pay for their upkeep

Factors = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Gradient:
    """The matrix `left.T @ right`, or without `left`, just `right`."""

    right: Tensor
    left: Tensor | None = None

    @cached_property
    def condensed(self) -> Tensor:
        """A matrix that gives the gradient's norm, also after any linear map of the rows."""
        return self.right if self.left is None else product(_root(self.left), self.right.T)

    def strongest(self, count: int) -> Self:
        """The `count` rows of the largest norms, in that order."""
        if self.left is None:
            return replace(self, right=self.right[self.right.norm(dim=1).argsort(descending=True)[:count]])
        norms = product(_root(self.right), self.left.T).norm(dim=0)
        return replace(self, left=self.left.T[norms.argsort(descending=True)[:count]].T)

    def rows(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows that `choose` would take from the whole matrix."""
        return choose(self.right) if self.left is None else choose(self.left.T) @ self.right


def _root(factor: Tensor) -> Tensor:
    """A square matrix R for which R.T @ R is factor @ factor.T."""
    return torch.linalg.qr(factor.T, mode="r").R


class Tape:
    """Differentiates one forward pass, as often as is asked, with respect to the tensors `leaves`."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.leaves = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
        self._factors = defaultdict[str, Factors](list)

    @contextmanager
    def recording(self, model: nn.Module, names: Collection[str]) -> Iterator[None]:
        """Run the model on the `leaves` within this. The gradients of `names` may come as factors."""
        with ExitStack() as stack:
            for path, module in plain_linears(model):
                if (name := f"{path}.weight") in names:
                    stack.enter_context(overridden(module, forward=partial(self._linear, name, module)))
            yield

    def _linear(self, name: str, module: nn.Linear, input: Tensor) -> Tensor:
        weight, is_plain = self.leaves[name], input.layout == torch.strided and not input.is_nested
        if not (module.weight is weight and is_plain and _saves(input.shape[:-1].numel(), weight)):
            return nn.Linear.forward(module, input)
        flat = _Factored.apply(input.reshape(-1, input.shape[-1]), weight, self._factors[name])
        return (flat if module.bias is None else flat + module.bias).view(*input.shape[:-1], -1)

    def backward(
        self,
        total: Tensor,
        names: Collection[str],
        take: Callable[[str, Gradient], None],
        again: bool,
    ) -> None:
        """Give `take` the gradient of `total` in each used leaf of `names`. `again` allows another pass.

        Each is let go once it is taken, since together they are as large as the model.
        """

        def pass_on(name: str, leaf: Tensor) -> None:
            whole, leaf.grad = None if leaf.grad is None else leaf.grad.to_dense(), None
            with torch.no_grad():
                if gradient := _joined(whole, self._factors[name], leaf):
                    take(name, gradient)
            self._factors[name].clear()

        for factors in self._factors.values():
            factors.clear()
        with ExitStack() as hooks:
            for name in names:
                hooks.enter_context(
                    self.leaves[name].register_post_accumulate_grad_hook(partial(pass_on, name))
                )
            total.backward(retain_graph=again, inputs=[self.leaves[name] for name in names])
        # Whether torch calls the hook of a leaf that got only factors is not documented.
        for name in [name for name in names if self._factors[name]]:
            pass_on(name, self.leaves[name])


def _saves(rows: int, weight: Tensor) -> bool:
    return 0 < LEAST_SAVING * rows <= min(weight.shape)


def _joined(whole: Tensor | None, factors: Factors, weight: Tensor) -> Gradient | None:
    """The sum over all uses of a weight. None if it ran on an empty batch, as a detector's mask head may."""
    if not factors:
        return None if whole is None else Gradient(whole)
    left, right = (torch.cat(each).to(weight.dtype) for each in zip(*factors, strict=True))
    if whole is not None:
        return Gradient(torch.addmm(whole, left.T, right))
    return Gradient(right, left) if _saves(len(left), weight) else Gradient(left.T @ right)


class _Factored(torch.autograd.Function):
    """A linear layer's product. Its backward pass lists the factors of the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, factors: Factors) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.factors = factors
        return product(inputs, weight)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, None, None]:
        inputs, weight = ctx.saved_tensors
        ctx.factors.append((slope, inputs))
        return product(slope.to(weight.dtype), weight.T) if ctx.needs_input_grad[0] else None, None, None
