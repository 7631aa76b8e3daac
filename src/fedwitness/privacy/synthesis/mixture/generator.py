"""The student: for each class, a mixture of Gaussians over the basis. It sees only noisy answers."""

import math

import torch
from torch import Tensor

from fedwitness.privacy.synthesis.mixture.basis import Basis
from fedwitness.privacy.synthesis.mixture.query import Answer, Estimate
from fedwitness.privacy.synthesis.mixture.recipe import MixtureRecipe
from fedwitness.randomness import gaussian_noise

# Tuning, not derived. It affects the images' quality, never their privacy. A class's reach is the typical
# distance from its images to their nearest fake.
FIRST_REACH = 0.3  # a first guess at that distance, for each pixel
REACH_DRIFT = 0.15  # the expected change of the reach's logarithm between queries
SHARE_DRIFT = 0.25  # the expected relative change of a fake's voters between queries
FLAT_PIXEL_VARIANCE = 4e-4  # lets a black or white pixel vary a little too
LONE_FAKE_FORGETTING = 4  # a class's only fake has settled after a step or two


class Generator:
    """A mixture for each class. Its centres, (classes, fakes, dimension), are the fakes that get votes."""

    def __init__(self, basis: Basis, classes: int, teachers: int, recipe: MixtureRecipe) -> None:
        self.basis, self._recipe, self._teachers = basis, recipe, teachers
        self.fakes = torch.zeros(classes, 1, len(basis))
        self.reach = torch.full((classes,), FIRST_REACH * math.sqrt(math.prod(basis.shape)))
        self._shares = torch.ones(classes, 1)
        self._class_sizes, self._class_size_precision = torch.zeros(classes), 0.0
        self._start_stage()

    def _start_stage(self) -> None:
        self._answers = 0
        self._targets = self.fakes.clone()
        self._weight: Tensor = torch.zeros_like(self._shares)
        self._noise: Tensor = torch.zeros_like(self._shares)
        self._smooth_covariances: dict[int, Tensor] = {}

    @property
    def class_sizes(self) -> Estimate:
        """Teachers voting on each class."""
        return Estimate(self._class_sizes, 1 / self._class_size_precision)

    def grow(self, count: int) -> None:
        """Replace each class's fakes by `count` drawn from the mixture. Popular ones split."""
        if count > self.fakes.shape[1]:
            self.fakes = torch.stack(
                [self.draw(label, count, self._recipe.split) for label in range(len(self.fakes))]
            )
            self._shares = torch.full(self.fakes.shape[:2], 1 / count)
            self._start_stage()

    def draw(self, label: int, count: int, spread: float) -> Tensor:
        """Coefficients of `count` images of one class."""
        picks = torch.searchsorted(self._shares[label].cumsum(0), (torch.arange(count) + 0.5) / count)
        centres = self.fakes[label, picks.clamp(max=self.fakes.shape[1] - 1)]
        variances, axes = torch.linalg.eigh(self._covariance(label, self._pooled_scatter()))
        return centres + (gaussian_noise(centres.shape, spread) * variances.clamp(min=0).sqrt()) @ axes.T

    def learn(self, answer: Answer) -> None:
        """Add the answer to the earlier ones of this stage, and fit the fakes to them all."""
        self._answers += 1
        count = self.fakes.shape[1]
        class_sizes = self._count_voters(answer.voters)
        noise = count * answer.excess.variance / (class_sizes * REACH_DRIFT) ** 2
        self.reach = self.reach * (answer.excess.value.sum(1) / class_sizes / (1 + noise)).clamp(-1, 1).exp()

        # Dividing by a small, noisy count would throw a fake far away.
        voters = class_sizes[:, None] * self._shares.clamp(min=0.5 / count)
        stride = (self._recipe.step if count > 1 else 1) * self.reach[:, None] / voters
        targets = self.fakes + stride[..., None] * answer.pull.value
        # Early answers count for less, since a fake's voters change as it moves.
        forgetting = self._recipe.forgetting if count > 1 else LONE_FAKE_FORGETTING
        weight = self._shares**2 * self._answers**forgetting
        self._weight += weight
        rate = weight / self._weight
        self._targets += rate[..., None] * (targets - self._targets)
        self._noise = (1 - rate) ** 2 * self._noise + (rate * stride) ** 2 * answer.pull.variance
        self.fakes = self._denoised_targets()

    def _count_voters(self, voters: Estimate) -> Tensor:
        count = voters.value.shape[1]
        precision = 1 / (count * voters.variance)
        self._class_size_precision += precision
        self._class_sizes += (
            precision / self._class_size_precision * (voters.value.sum(1) - self._class_sizes)
        )
        sizes = self._class_sizes.clamp(max=self._teachers).clamp(min=1 + 2 * self.class_sizes.variance**0.5)
        rate = 1 / (1 + voters.variance**0.5 * count / (SHARE_DRIFT * sizes[:, None]))
        shares = self._shares.lerp(voters.value / sizes[:, None], rate.clamp(min=1 / (self._answers + 1)))
        shares = shares.clamp(min=0.1 / count)
        self._shares = shares / shares.sum(1, keepdim=True)
        return sizes

    def _denoised_targets(self) -> Tensor:
        """The posterior means: a target is believed along the directions in which its class varies."""
        mean = self._mean(self._targets)
        mean_noise = (self._shares**2 * self._noise).sum(1)[:, None, None]
        prior = self.basis.variance * math.prod(self.basis.shape) / 4
        fakes = (mean * prior / (prior + mean_noise)).expand_as(self._targets).clone()
        if fakes.shape[1] == 1:
            return fakes
        pooled = self._pooled_scatter()
        for label, offsets in enumerate(self._targets - mean):
            variances, axes = torch.linalg.eigh(self._covariance(label, pooled))
            variances = variances.clamp(min=1e-12)
            fakes[label] += (offsets @ axes * variances / (variances + self._noise[label, :, None])) @ axes.T
        return fakes

    def _covariance(self, label: int, pooled_scatter: Tensor) -> Tensor:
        recipe, offsets = self._recipe, self._weighted_offsets(slice(label, label + 1))
        return (
            recipe.smooth_weight * self.reach[label] ** 2 * self._smooth_covariance(label)
            + recipe.class_weight * offsets.T @ offsets
            + recipe.pooled_weight * pooled_scatter
        )

    def _smooth_covariance(self, label: int) -> Tensor:
        """Smooth variation of trace 1, where there is room: a pixel of mean m varies less than m(1 - m)."""
        if label not in self._smooth_covariances:
            mean = self.basis.decode(self._shares[label] @ self.fakes[label]).flatten()
            room = (mean * (1 - mean) + FLAT_PIXEL_VARIANCE).sqrt()
            scale = (self.basis.vectors * room) @ self.basis.vectors.T
            covariance = (scale * self.basis.variance) @ scale
            self._smooth_covariances[label] = covariance / covariance.trace()
        return self._smooth_covariances[label]

    def _pooled_scatter(self) -> Tensor:
        offsets = self._weighted_offsets(slice(None))
        return offsets.T @ offsets / len(self.fakes)

    def _weighted_offsets(self, labels: slice) -> Tensor:
        fakes, shares = self.fakes[labels], self._shares[labels, :, None]
        return ((fakes - (shares * fakes).sum(1, keepdim=True)) * shares.sqrt()).flatten(0, 1)

    def _mean(self, values: Tensor) -> Tensor:
        return (self._shares[..., None] * values).sum(1, keepdim=True)
