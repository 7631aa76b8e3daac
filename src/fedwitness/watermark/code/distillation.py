"""A second code, in what a copy predicts on ordinary inputs, where a student has to learn it.

It changes each class's score by a random smooth function of the input: any student can learn those, and
so its own errors hardly resemble them. Only the head changes, so they are the smooth functions that the
head's inputs can also express.

It is made from the head's own code. Independent values would drown that one where the weights are read.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import adaptive_avg_pool2d

from fedwitness.models.watching import mean_patches, watching
from fedwitness.tensors import State
from fedwitness.watermark.keys import Stream
from fedwitness.watermark.recipe import DistillationRecipe
from fedwitness.watermark.scheme import Scheme

LEAST_INPUTS = 200  # twice the smooth functions that are fitted to them
BATCH_VALUES = 1 << 18
FAINT = 1e-3  # nats: small enough for the probabilities to move in proportion


@dataclass(frozen=True)
class Sample:
    """What an unmarked model makes of some inputs, a row for each."""

    coarse: Tensor  # the input, without its fine detail
    features: Tensor  # what the head is fed
    scores: Tensor

    def rows(self, which: Tensor | slice) -> "Sample":
        """The sample of some of the inputs."""
        return Sample(self.coarse[which], self.features[which], self.scores[which])


@torch.no_grad()
def sample_of(scheme: Scheme, model: nn.Module, weights: State, inputs: Tensor) -> Sample:
    """Run the model on `inputs`, which are images in [0, 1], or else as the model takes them."""
    head, features, scores = scheme.layout.head, [], []
    for batch in inputs.split(max(8, BATCH_VALUES // inputs[0].numel())):
        with watching(model, [head]) as seen:
            scores.append(functional_call(model, weights, scheme.as_inputs(batch, model), tie_weights=False))
        features.append(mean_patches(model.get_submodule(head), seen[head].input))
    if inputs.ndim == 4:
        side = scheme.recipe.distillation.smooth_side
        inputs = adaptive_avg_pool2d(inputs, (min(inputs.shape[2], side), min(inputs.shape[3], side)))
    return Sample(inputs.flatten(1).float().cpu(), *(torch.cat(t).float().cpu() for t in (features, scores)))


@dataclass(frozen=True)
class _ClassMap:
    """One class's part of the code. `basis` is orthonormal, so a code in it is white too."""

    basis: Tensor  # (features, directions)
    to_weights: Tensor  # (features, directions)
    to_smooth: Tensor  # (smooth functions, directions): the nearest smooth function to each direction
    centre: Tensor  # of the smooth functions


class DistillationCode:
    """The linear map from a code to a change of the head, and its transpose, which reads one.

    Other ordinary inputs give nearly the same map, so a verifier can do without the operator's.
    """

    def __init__(self, sample: Sample, recipe: DistillationRecipe) -> None:
        self._recipe = recipe
        self._unmarked = sample.rows(slice(recipe.cancel_inputs))
        held_out = torch.arange(len(sample.scores)) % recipe.held_out == 0
        own, others = sample.rows(~held_out), sample.rows(held_out)
        self._mean = own.coarse.mean(0)
        sizes, directions = _principal(own.coarse - self._mean, recipe.smooth_rank)
        self._to_smooth = directions * sizes.rsqrt()  # halfway to white, so the ridge favours the smoothest
        self._span = _principal(own.features, recipe.feature_rank)[1]
        features, smooth = own.features @ self._span, self._smooth(own)
        doubts = _doubt(own.scores / recipe.temperature).T
        self._maps = [_class_map(features, smooth, each, recipe) for each in doubts]
        features = others.features @ self._span
        self._divergence = 0.5 * sum(
            float(doubt @ (features @ each.to_weights).square().sum(1)) / len(features)
            for doubt, each in zip(_doubt(others.scores).T, self._maps, strict=True)
        )

    def change(self, code: Stream, divergence: float) -> Tensor:
        """The head's change, which moves the probabilities by `divergence` nats on average over codes."""
        values = code.gaussian(len(self._maps), len(self._span)) @ self._span
        rows = [each.to_weights @ (row @ each.basis) for row, each in zip(values, self._maps, strict=True)]
        return torch.stack(rows) @ self._span.T * math.sqrt(divergence / max(self._divergence, 1e-30))

    def change_for(self, copy: Sample, code: Stream, divergence: float) -> Tensor:
        """`change`, and what takes the copy's other marks out of its answers, where they would blur this one.

        `copy` is of the first `cancel_inputs` of the inputs that shaped the code.
        """
        change, unmarked = self.change(code, divergence), self._unmarked
        blur = copy.scores - unmarked.scores + (copy.features - unmarked.features) @ change.T
        features = copy.features @ self._span
        whiten = _whitening(features, self._recipe.cancel_ridge)
        return change - blur.T @ features @ whiten @ whiten @ self._span.T

    def read(self, sample: Sample, surprises: Tensor) -> Tensor:
        """The rows to compare a code with. `surprises` is how far each probability is above the expected."""
        features, smooth, rows = sample.features @ self._span, self._smooth(sample), []
        for surprise, each in zip(surprises.float().T, self._maps, strict=True):
            whole = surprise @ features @ each.to_weights
            learnable = surprise @ (smooth - each.centre) @ each.to_smooth
            rows.append(each.basis @ learnable.lerp(whole, self._recipe.rough_share))
        return torch.stack(rows) @ self._span.T

    def best_score(self, sample: Sample) -> float:
        """About what a perfect student would score: the root of the number of directions that count."""
        code, temperature = Stream(bytes(32)), self._recipe.temperature  # any code will do
        moved = sample.scores + sample.features @ self.change(code, FAINT).T
        rows = self.read(sample, (moved / temperature).softmax(1) - (sample.scores / temperature).softmax(1))
        return float((rows * code.gaussian(*rows.shape)).sum() / (rows.norm() + 1e-30))

    def _smooth(self, sample: Sample) -> Tensor:
        return (sample.coarse - self._mean) @ self._to_smooth


def _class_map(features: Tensor, smooth: Tensor, doubt: Tensor, recipe: DistillationRecipe) -> _ClassMap:
    """Canonical correlations of features and smooth functions, where the class is in doubt."""
    weights = (doubt / len(doubt) + 1e-12)[:, None]
    centre = (weights * smooth).sum(0) / weights.sum()
    left, right = features * weights.sqrt(), (smooth - centre) * weights.sqrt()
    whiten_left, whiten_right = _whitening(left, recipe.feature_ridge), _whitening(right, recipe.smooth_ridge)
    basis, correlations, mates = torch.linalg.svd(
        whiten_left @ (left.T @ right) @ whiten_right, full_matrices=False
    )
    gains = correlations**recipe.smoothness
    return _ClassMap(
        basis, whiten_left @ basis * gains, whiten_right @ mates.T * (correlations * gains), centre
    )


def _doubt(scores: Tensor) -> Tensor:
    """How fast each class's probability moves with its score."""
    probabilities = scores.softmax(1)
    return probabilities * (1 - probabilities)


def _principal(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The strongest singular values, and their directions as columns."""
    _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    return sizes[:most].clamp(min=1e-4 * float(sizes[0]) + 1e-12), directions[:most].T


def _whitening(rows: Tensor, ridge: float) -> Tensor:
    """The symmetric matrix that whitens `rows`. Unlike an eigenbasis, it changes little when they do."""
    energies, basis = torch.linalg.eigh((rows.T @ rows).double())
    return (basis * (energies.clamp(min=0) + ridge * energies.mean() + 1e-30).rsqrt() @ basis.T).float()
