"""DataLens's only code that reads the private images. Nothing leaves it but votes."""

import math

import psutil
import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from fedwitness.errors import InputError
from fedwitness.privacy.synthesis.datalens.discriminators import Discriminators, weight_shapes
from fedwitness.privacy.synthesis.datalens.recipe import BETAS, CLIP, LEARNING_RATE, DataLensRecipe
from fedwitness.privacy.synthesis.shards import deal
from fedwitness.privacy.topagg import Votes, compress
from fedwitness.randomness import SecretRandom

# Pixel values in the shards of one cohort: enough to keep a GPU busy, or few enough for a CPU's cache.
COHORT_VALUES = {"cuda": 6_000_000, "cpu": 100_000}
ACTIVATIONS = 120  # held for each of those values while a cohort trains; rounded up from a measurement
VOTING_BYTES = 32  # for each value of all shards: a vote's gradients, their copies and the signs' indices


class Teachers:
    """A discriminator for each shard. Its votes depend on its shard, the public fakes and its own coins."""

    def __init__(
        self, images: Tensor, labels: Tensor, classes: int, recipe: DataLensRecipe, device: torch.device
    ) -> None:
        shards = deal(len(images), recipe.shard_size)
        self.count, self._classes = len(shards), classes
        shapes = weight_shapes(tuple(images.shape[1:]), classes, recipe.teacher_width)
        # On a GPU, thousands of teachers are bound by memory and its speed. No privacy rests on precision.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        shard_values = recipe.shard_size * images[0].numel()
        cohort_size = min(self.count, max(1, COHORT_VALUES[device.type] // shard_values))
        weight_bytes = sum(map(math.prod, shapes.values())) * dtype.itemsize
        kept = self.count * (3 * weight_bytes + VOTING_BYTES * shard_values)  # with Adam's two moments
        working = cohort_size * (weight_bytes + ACTIVATIONS * dtype.itemsize * shard_values)
        _check_memory(kept + working, self.count, device)

        coins = torch.Generator(device).manual_seed(SecretRandom().getrandbits(63))  # for starting weights
        self._cohorts = [
            _Cohort(
                Discriminators(len(rows), shapes, coins, dtype),
                (images[rows].to(device) / 255).to(dtype),
                labels[rows].to(device),
                classes,
            )
            for rows in shards.split(cohort_size)
        ]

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
    """Teachers that are computed together. Adam works value by value, so each has moments of its own."""

    def __init__(self, networks: Discriminators, images: Tensor, labels: Tensor, classes: int) -> None:
        self._networks, self._real, self._labels = networks, images.movedim(1, -1), labels
        self._hot = one_hot(labels, classes).mT.to(images)
        self._optimizer = torch.optim.Adam(networks.parameters(), LEARNING_RATE, BETAS, fused=True)

    def learn(self, fakes: Tensor, steps: int) -> None:
        matching = fakes.to(self._real)[torch.arange(len(fakes), device=fakes.device), self._labels]
        both = torch.stack([self._real, matching.movedim(1, -1)], 2)
        for _ in range(steps):
            real, fake = self._networks(both, self._hot).float().unbind(1)
            (softplus(-real) + softplus(fake)).mean(1).sum().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def gradients(self, fakes: Tensor, hot: Tensor) -> Tensor:
        teachers = len(self._real)
        shown = fakes.detach().to(self._real).movedim(0, -1)[:, None]
        shown = shown.expand(teachers, *shown.shape).requires_grad_()
        logits = self._networks(shown, hot.to(self._real).expand(teachers, -1, -1)).float()
        (gradients,) = torch.autograd.grad(-softplus(-logits).mean(2).sum(), shown)
        return gradients.movedim(-1, 1).flatten(2)


def _check_memory(needed: int, teachers: int, device: torch.device) -> None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"DataLens needs about {needed / 1e9:,.1f} GB for these {teachers:,} teachers, and {device} has "
            f"{free / 1e9:,.1f} GB free. Lower --teacher-width or --size, or use the default --method."
        )
