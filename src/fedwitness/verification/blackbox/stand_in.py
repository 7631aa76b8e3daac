"""A stand-in for the suspect: the unmarked model, changed as little as it takes to give its answers.

Its change is the part of the suspect's own that the queries can see, and is read like a leaked file's.
"""

import copy
from collections.abc import Collection

import torch
from torch import Tensor, nn

from fedwitness.models.plain import load_state
from fedwitness.tensors import State
from fedwitness.verification.blackbox.answers import are_labels
from fedwitness.verification.blackbox.queries import batch_size_for
from fedwitness.watermark.scheme import Scheme

HISTORY_VALUES = 1 << 26  # bounds the optimiser's memory
# The error expected in an answer, in units of a mark's effect on the class scores.
SCORE_NOISE = 0.5
LABEL_NOISE = 1.0


class StandIn:
    """A copy of the model that is fitted to answers.

    `spread` is the change expected in one weight, and `effect` that of a mark on the class scores.
    """

    def __init__(
        self,
        scheme: Scheme,
        model: nn.Module,
        reference: State,
        trainable: Collection[str],
        spread: float,
        effect: float,
    ) -> None:
        self._scheme, self._spread, self._effect = scheme, spread, effect
        self.steps = 0
        self._model = copy.deepcopy(model).eval().requires_grad_(False)
        load_state(self._model.to(memory_format=torch.contiguous_format), reference)  # as L-BFGS needs
        self._free = {
            name: p.requires_grad_() for name, p in self._model.named_parameters() if name in trainable
        }
        self._start = {name: parameter.detach().clone() for name, parameter in self._free.items()}

    def scores(self, images: Tensor) -> Tensor:
        """The stand-in's class scores for images in [0, 1]."""
        return self._model(self._scheme.as_inputs(images, self._model))

    def change(self) -> State:
        """How far fitting has moved each trained tensor."""
        return {name: (p.detach() - self._start[name]).nan_to_num(0, 0, 0) for name, p in self._free.items()}

    def fit(self, images: Tensor, answers: Tensor, steps: int) -> None:
        """Move towards the most probable weights, given the answers. It goes on from the last fit."""
        parameters = list(self._free.values())
        images, answers = images.to(parameters[0].device), answers.to(parameters[0].device)
        size = batch_size_for(images)
        history = min(40, max(4, HISTORY_VALUES // sum(p.numel() for p in parameters)))
        optimiser = torch.optim.LBFGS(
            parameters, max_iter=steps, history_size=history, line_search_fn="strong_wolfe"
        )
        if are_labels(answers):
            sharpness, weight = 1 / (LABEL_NOISE * self._effect), 1.0
        else:  # near a tie, this makes the cross-entropy a sum of squared errors in the scores
            sharpness, weight = 1.0, answers.shape[1] / (SCORE_NOISE * self._effect) ** 2

        def surprise() -> float:
            optimiser.zero_grad()
            moves = [(p - self._start[name]).square().sum() for name, p in self._free.items()]
            prior = torch.stack(moves).sum() / (2 * self._spread**2)
            prior.backward()
            total = prior.detach().double()
            for batch, wanted in zip(images.split(size), answers.split(size), strict=True):
                scores = self.scores(batch)
                scores.register_hook(_flush_subnormals)
                loss = -weight * (wanted * (sharpness * scores.double()).log_softmax(1)).sum()
                loss.backward()
                total += loss.detach()
            return float(total)

        optimiser.step(surprise)
        self.steps += steps


def _flush_subnormals(gradient: Tensor) -> Tensor:
    """Set tiny gradients to zero. Those of very unlikely classes are subnormal, and slow to multiply."""
    return nn.functional.hardshrink(gradient, 1e-12)
