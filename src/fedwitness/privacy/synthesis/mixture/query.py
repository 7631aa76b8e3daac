"""One question to the teachers: how an answer becomes k signs, and what the noisy sum of them means."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fedwitness.privacy.topagg import Votes, agreed_signs, compress
from fedwitness.randomness import gaussian_noise

CLIP = 1e-5  # the paper's; nearly every kept coordinate then votes its plain sign


class Estimate(NamedTuple):
    """A noisy value, and its variance."""

    value: Tensor
    variance: float  # of the privacy noise in each entry


class Answer(NamedTuple):
    """Sums over the teachers that chose each fake, shaped (classes, fakes, ...)."""

    pull: Estimate  # of their gradients, each scaled to length 1
    voters: Estimate  # of 1
    excess: Estimate  # of log(gradient length / reach), held to [-1, 1]


@dataclass(frozen=True)
class Ballot:
    """How a teacher's k signs are shared out. Signs lose a gradient's length, so a few report it."""

    dimension: int
    gradient_signs: int

    @property
    def presence_signs(self) -> int:
        """The number of signs that count a teacher as a voter."""
        return max(1, self.gradient_signs // 8)

    @property
    def length_signs(self) -> int:
        """The number of signs that report the gradient's length."""
        return max(1, self.gradient_signs // 16)

    @property
    def top_k(self) -> int:
        """The number of signs that a teacher casts in all."""
        return self.gradient_signs + self.presence_signs + self.length_signs

    @property
    def width(self) -> int:
        """The number of places in one fake's tally."""
        return self.dimension + self.presence_signs + self.length_signs

    @cached_property
    def gain(self) -> float:
        """The length of a teacher's mean vote, over random rotations."""
        directions = gaussian_noise([2000, self.dimension], 1)
        directions /= directions.norm(dim=1, keepdim=True)
        return float(directions.abs().topk(self.gradient_signs).values.sum(1).mean())


class Query:
    """Fakes shaped (classes, fakes, dimension), and each class's typical distance to them. All public."""

    def __init__(self, ballot: Ballot, fakes: Tensor, reach: Tensor) -> None:
        self.ballot, self.fakes, self.reach = ballot, fakes, reach
        self.size = fakes.shape[0] * fakes.shape[1] * ballot.width
        # In random axes, the top-k signs point along the gradient on average, whatever its shape.
        self._rotation = torch.linalg.qr(gaussian_noise([ballot.dimension] * 2, 1)).Q

    def cast(self, chosen: Tensor, gradients: Tensor) -> Votes:
        """A row of `top_k` votes for each teacher, from its gradient at the fake (flat index) it chose."""
        ballot, device = self.ballot, gradients.device
        direction = compress(gradients @ self._rotation.to(device), ballot.gradient_signs, CLIP)
        reach = self.reach.to(device)[chosen // self.fakes.shape[1]]
        report = gradients.new_ones((len(gradients), ballot.presence_signs + ballot.length_signs))
        report[:, ballot.presence_signs :] = (gradients.norm(dim=1) / reach).log()[:, None]
        extras = compress(report, report.shape[1], clip=1)
        indices = torch.cat([direction.indices, extras.indices + ballot.dimension], 1)
        positive = torch.cat([direction.positive, extras.positive], 1)
        return Votes(indices + ballot.width * chosen[:, None], positive)

    def read(self, noisy_tally: Tensor, sigma: float, sigmas_to_count: float) -> Answer:
        """The answer that a noisy tally gives. Pulls under `sigmas_to_count` sigmas count as 0."""
        ballot = self.ballot
        sums = noisy_tally.cpu().view(*self.fakes.shape[:2], ballot.width)
        pull, presence, length = sums.split(
            [ballot.dimension, ballot.presence_signs, ballot.length_signs], -1
        )
        # The paper keeps only the tally's sign. Its size costs no more privacy, and says how far to move.
        pull = agreed_signs(pull, sigmas_to_count * sigma) * pull.abs()
        return Answer(
            Estimate(pull @ self._rotation.T / ballot.gain, (sigma / ballot.gain) ** 2),
            Estimate(presence.mean(-1), sigma**2 / ballot.presence_signs),
            Estimate(length.mean(-1), sigma**2 / ballot.length_signs),
        )
