"""A stand-in for the suspect: the unmarked model, changed as little as it takes to give its answers.

Its change is the part of the suspect's own that the queries can see, and is read like a leaked file's.
"""

import copy
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from fedwitness.models.plain import load_state
from fedwitness.tensors import State
from fedwitness.verification.blackbox.answers import are_labels
from fedwitness.verification.blackbox.queries import batch_size_for
from fedwitness.watermark.code.distillation import Sample
from fedwitness.watermark.scheme import Scheme

HISTORY_VALUES = 1 << 26  # bounds the optimiser's memory
# The error expected in an answer, in units of a mark's effect on the class scores.
SCORE_NOISE = 0.5
LABEL_NOISE = 1.0
HEAD_STEPS = 60


def misfit(answers: Tensor, effect: float) -> Callable[[Tensor, Tensor], Tensor]:
    """The negative log-likelihood of some of these answers, as a function of them and of class scores.

    `effect` is that of a mark on the class scores.
    """
    if are_labels(answers):
        sharpness, weight = 1 / (LABEL_NOISE * effect), 1.0
    else:  # near a tie, this makes the cross-entropy a sum of squared errors in the scores
        sharpness, weight = 1.0, answers.shape[1] / (SCORE_NOISE * effect) ** 2
    return lambda given, scores: -weight * (given * (sharpness * scores.double()).log_softmax(1)).sum()


@torch.enable_grad()
def head_change(sample: Sample, answers: Tensor, spread: float, effect: float) -> Tensor:
    """The most probable change of the head's weight, if nothing else had changed.

    The model need not run for that, so it takes a fiftieth of a `StandIn`'s time.
    """
    loss_of = misfit(answers, effect)
    _, sizes, axes = torch.linalg.svd(sample.features, full_matrices=False)
    # In these units, every direction of the features has about the same curvature.
    units = axes * (spread**-2 + (sizes / (SCORE_NOISE * effect)) ** 2).rsqrt()[:, None]
    features = sample.features @ units.T
    moves = torch.zeros(answers.shape[1], len(units), requires_grad=True)

    def surprise() -> Tensor:
        prior = (moves * units.norm(dim=1)).square().sum() / (2 * spread**2)
        total = prior + loss_of(answers, _flushed(sample.scores + features @ moves.T))
        total.backward()
        return total

    _minimise(surprise, [moves], HEAD_STEPS)
    return (moves.detach() @ units).nan_to_num(0, 0, 0)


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
        size, loss_of = batch_size_for(images), misfit(answers, self._effect)

        def surprise() -> Tensor:
            moves = [(p - self._start[name]).square().sum() for name, p in self._free.items()]
            prior = torch.stack(moves).sum() / (2 * self._spread**2)
            prior.backward()
            total = prior.detach().double()
            for batch, given in zip(images.split(size), answers.split(size), strict=True):
                loss = loss_of(given, _flushed(self.scores(batch)))
                loss.backward()
                total += loss.detach()
            return total

        _minimise(surprise, parameters, steps)


def _minimise(surprise: Callable[[], Tensor], parameters: Sequence[Tensor], steps: int) -> None:
    """Take `steps` of L-BFGS. `surprise` gives the loss, and adds its gradient to the parameters."""
    history = min(40, max(4, HISTORY_VALUES // sum(each.numel() for each in parameters)))
    optimiser = torch.optim.LBFGS(
        parameters, max_iter=steps, history_size=history, line_search_fn="strong_wolfe"
    )

    def afresh() -> float:
        optimiser.zero_grad()
        return surprise().item()

    optimiser.step(afresh)


def _flushed(scores: Tensor) -> Tensor:
    """The scores, with tiny gradients set to zero. Unlikely classes' are subnormal, and slow to multiply."""
    scores.register_hook(lambda gradient: nn.functional.hardshrink(gradient, 1e-12))
    return scores
