"""The authors' teachers: a DCGAN discriminator for each shard, trained by Adam throughout."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from fedwitness.privacy.topagg import Votes, compress
from fedwitness.randomness import SecretRandom
from fedwitness_benchmarks.published_datalens.discriminators import Discriminators, weight_shapes
from fedwitness_benchmarks.published_datalens.settings import BETAS, CLIP, LEARNING_RATE

COHORT = {"cuda": 50, "cpu": 8}  # teachers computed together: as by the authors, or what fits a CPU's cache


class Teachers:
    """`images` and `labels` have a row for each teacher."""

    def __init__(self, images: Tensor, labels: Tensor, classes: int, width: int) -> None:
        self._classes, device = classes, images.device
        shapes = weight_shapes(tuple(images.shape[2:]), classes, width)
        # On a GPU, thousands of teachers are bound by memory and its speed.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        size = math.gcd(len(images), COHORT[device.type])
        coins = torch.Generator(device).manual_seed(SecretRandom().getrandbits(63))  # for starting weights
        self._cohorts = [
            _Cohort(Discriminators(size, shapes, coins, dtype), (x / 255).to(dtype), y, classes)
            for x, y in zip(images.split(size), labels.split(size), strict=True)
        ]

    def share_moments(self) -> None:
        """Let all cohorts use one set of Adam's moments, so that one image reaches many teachers."""
        shared: dict[str, dict[str, Any]] = {}
        for cohort in self._cohorts:
            for name, weight in cohort.networks.named_parameters():
                cohort.optimizer.state[weight] = shared.setdefault(name, {})

    def learn(self, fakes: Tensor, steps: int) -> None:
        """Train each teacher against the fakes of its labels. `fakes` is (shard size, classes, C, H, W).

        So no private label ever passes through the generator.
        """
        for cohort in self._cohorts:
            cohort.learn(fakes, steps)

    def vote(self, fakes: Tensor, labels: Tensor, top_k: int) -> Votes:
        """(teachers, fakes, top_k) signs: how each teacher would change each fake to find it more real."""
        hot = one_hot(labels, self._classes).T.to(fakes)
        return compress(torch.cat([cohort.gradients(fakes, hot) for cohort in self._cohorts]), top_k, CLIP)


class _Cohort:
    """Teachers that are computed together."""

    def __init__(self, networks: Discriminators, images: Tensor, labels: Tensor, classes: int) -> None:
        self.networks, self._real, self._labels = networks, images.movedim(1, -1), labels
        self._hot = one_hot(labels, classes).mT.to(images)
        self.optimizer = torch.optim.Adam(networks.parameters(), LEARNING_RATE, BETAS, fused=True)

    def learn(self, fakes: Tensor, steps: int) -> None:
        matching = fakes.to(self._real)[torch.arange(len(fakes), device=fakes.device), self._labels]
        both = torch.stack([self._real, matching.movedim(1, -1)], 2)
        for _ in range(steps):
            real, fake = self.networks(both, self._hot).float().unbind(1)
            (softplus(-real) + softplus(fake)).mean(1).sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def gradients(self, fakes: Tensor, hot: Tensor) -> Tensor:
        teachers = len(self._real)
        shown = fakes.detach().to(self._real).movedim(0, -1)[:, None]
        shown = shown.expand(teachers, *shown.shape).requires_grad_()
        logits = self.networks(shown, hot.to(self._real).expand(teachers, -1, -1)).float()
        (gradients,) = torch.autograd.grad(-softplus(-logits).mean(2).sum(), shown)
        return gradients.movedim(-1, 1).flatten(2)
