"""Attacks that know where the leaker's data looks: they keep what a layer does there, and spoil the rest."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedwitness.models.watching import patches, watching
from fedwitness.research.attacks.removal.degrading import truncated
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.tensors import State
from fedwitness.watermark.layout import weight_name

# Round sample sizes for a layer's inputs, which keep its SVD quick.
INPUTS, PATCHES = 1024, 4096
BATCH = 64
RIDGE = 0.1  # of the mean energy: noise in fainter directions grows no further, as other data may look there


@dataclass(frozen=True)
class Excited:
    """The directions of one layer's inputs, a row each, from the strongest to the faintest."""

    energies: Tensor
    directions: Tensor

    @classmethod
    def by(cls, samples: Tensor) -> Self:
        _, values, directions = torch.linalg.svd(samples, full_matrices=False)
        return cls(values.square().cpu(), directions.cpu())

    def main(self, energy: float) -> Tensor:
        """The fewest directions that hold this share of the energy."""
        held = self.energies.cumsum(0)
        return self.directions[: int((held < energy * held[-1]).sum()) + 1]

    @property
    def loudness(self) -> Tensor:
        """How far a change along each direction moves the outputs, beside one that the data never takes."""
        ridge = RIDGE * self.energies.sum() / self.directions.shape[1]
        return (1 + self.energies / ridge.clamp(min=1e-30)).sqrt()


Sight = dict[str, Excited]  # by the name of the layer's weight


@torch.no_grad()
def sight_of(leaker: Leaker, state: State) -> Sight:
    """What the leaker's data excites in each layer of that model."""
    model, generator, batches = leaker.holding(state), leaker.generator(), leaker.inputs(INPUTS).split(BATCH)
    samples: dict[str, list[Tensor]] = {layer: [] for layer in leaker.layers}
    for batch in batches:
        with watching(model, leaker.layers) as seen:
            model(batch)
        for layer, passage in seen.items():
            rows = patches(model.get_submodule(layer), passage.input).flatten(0, 1)
            chosen = torch.randperm(len(rows), generator=generator)[: PATCHES // len(batches)]
            samples[layer].append(rows[chosen])
    return {weight_name(layer): Excited.by(torch.cat(rows)) for layer, rows in samples.items()}


def project(leaker: Leaker, state: State, energy: float) -> State:
    """Keep only what each layer does along the main directions of its inputs on the leaker's data.

    This aims at marks that hide where the data does not look. `energy` is the share of the inputs' second
    moment that the directions hold.
    """
    return projected(sight_of(leaker, state), state, energy)


def projected(sight: Sight, state: State, energy: float) -> State:
    """`project`, for a leaker that has already looked."""
    kept = {name: excited.main(energy) for name, excited in sight.items()}
    return state | {n: (state[n].flatten(1) @ rows.T @ rows).view(state[n].shape) for n, rows in kept.items()}


def low_rank_as_seen(sight: Sight, state: State, rank: int) -> State:
    """Give each layer the matrix of that rank whose outputs on the leaker's data are nearest to its own."""
    changed = {}
    for name, excited in sight.items():
        loudness, directions = excited.loudness, excited.directions
        heard = truncated(state[name].flatten(1) @ directions.T * loudness, rank)
        changed[name] = (heard / loudness @ directions).view(state[name].shape)
    return state | changed


def hidden_noise(
    sight: Sight, state: State, deviations: dict[str, float], generator: torch.Generator
) -> State:
    """Add noise of each weight's deviation, but less of it where the leaker's data would notice."""
    changed = {}
    for name, excited in sight.items():
        weight, directions = state[name].flatten(1), excited.directions
        noise = torch.randn(weight.shape, generator=generator)
        noise -= (noise @ directions.T * (1 - 1 / excited.loudness)) @ directions
        changed[name] = (weight + deviations[name] * noise).view(state[name].shape)
    return state | changed
