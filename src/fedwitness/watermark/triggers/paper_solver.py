"""DUW's injection as printed (Algorithm 1, Eq. 5): the baseline."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fedwitness.models.watching import watching
from fedwitness.tensors import State, trainable_names
from fedwitness.watermark.layout import Layout
from fedwitness.watermark.triggers.decoder import pooled


@dataclass(frozen=True)
class PaperSolver:
    """Embeds triggers by gradient descent."""

    steps: int = 10
    lr: float = 0.1
    beta: float = 0.1

    def solve(
        self, model: nn.Module, layout: Layout, weights: State, triggers: Tensor, rows: Tensor, target: int
    ) -> State:
        """The feature extractor's new parameters. The decoder `rows` stand in for the head."""

        def decoded(state: State) -> Tensor:
            with watching(model, [layout.head]) as seen:
                functional_call(model, state, triggers, tie_weights=False)
            return pooled(seen[layout.head].input, layout.features) @ rows.to(triggers).T

        extractor = [name for name in trainable_names(model) if name.rpartition(".")[0] != layout.head]
        return self.descend(weights, extractor, decoded, target)

    @torch.enable_grad()
    def descend(
        self, weights: State, names: list[str], scores: Callable[[State], Tensor], target: int
    ) -> State:
        """Gradient steps on cross-entropy plus beta / 2 times the squared distance from `weights`."""
        moving = {name: weights[name].clone().requires_grad_() for name in names}
        for _ in range(self.steps):
            logits = scores(weights | moving)
            loss = functional.cross_entropy(logits, logits.new_full((len(logits),), target, dtype=torch.long))
            gradients = torch.autograd.grad(loss, list(moving.values()), materialize_grads=True)
            with torch.no_grad():
                for (name, value), gradient in zip(moving.items(), gradients, strict=True):
                    value.lerp_(weights[name], self.lr * self.beta).sub_(gradient, alpha=self.lr)
        return {name: value.detach() for name, value in moving.items()}
