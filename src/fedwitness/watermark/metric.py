"""The distance in which a mark is kept small: how much a change of weights moves a layer's outputs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Metric:
    """(I + C / ridge)^-1, where C is the second moment of a layer's inputs, from C's strongest directions."""

    directions: Tensor  # (row width, rank), orthonormal
    damping: Tensor  # the share of each direction that is taken out

    @classmethod
    def fit(
        cls,
        inputs: Tensor,
        rank: int,
        ridge: float,
        update: Tensor | None = None,
        weight: float = 1.0,
        start: Tensor | None = None,
    ) -> Self:
        """Fit the metric to `inputs`, a sample a row. `ridge` is relative to the mean of C's diagonal.

        `update` is what training last added to the layer's weight. Each of its rows is a weighted sum of
        the clients' real inputs, so it shows directions that made-up samples miss. Its norm counts as
        `weight` times that of the samples. `start` has some of the samples, if `inputs` only shares their C.
        """
        samples, floor = len(inputs), ridge * float(inputs.square().mean()) + 1e-30
        # One step of subspace iteration from the samples themselves: no random start, so it repeats.
        start = _spread(inputs, rank) if start is None else start
        if update is not None and (length := float(update.norm())) > 1e-20:
            rows = update.flatten(1) / length * weight * inputs.norm()
            some = _spread(rows, rank // 2)
            start, inputs = torch.cat([_spread(inputs, rank - len(some)), some]), torch.cat([inputs, rows])
        basis = torch.linalg.qr(inputs.T @ (inputs @ start.T)).Q
        projected = (inputs @ basis).double()
        energy, rotation = torch.linalg.eigh(projected.T @ projected / samples)
        energy = energy.clamp(min=0)
        return cls(basis @ rotation.to(basis.dtype), (energy / (energy + floor)).to(basis.dtype))

    @classmethod
    def plain(cls, weight: Tensor) -> Self:
        """The metric that favours no direction of the weight's rows."""
        return cls(weight.new_zeros(weight[0].numel(), 0), weight.new_zeros(0))

    def soften(self, rows: Tensor) -> Tensor:
        """The ridge solve: the change nearest to `rows` that also leaves the outputs nearly alone."""
        return torch.addmm(rows, (rows @ self.directions) * self.damping, self.directions.T, alpha=-1)

    def add_softened(self, base: Tensor, rows: Tensor, scale: float) -> None:
        """Turn `rows` into base + scale * soften(rows), with nothing of that size in between."""
        along = (rows @ self.directions) * self.damping
        torch.add(base, rows, alpha=scale, out=rows).addmm_(along, self.directions.T, alpha=-scale)

    def steer(self, inputs: Tensor, shifts: Tensor, slack: float) -> Tensor:
        """The smallest dW with inputs @ dW.T close to `shifts`: R' (A C^-1 A' + lambda I)^-1 A C^-1."""
        softened = self.soften(inputs)
        gram = (softened @ inputs.T).double()
        gram.diagonal().add_(slack * gram.diagonal().mean() + 1e-30)
        return torch.linalg.solve(gram, shifts.double()).to(inputs.dtype).T @ softened


def _spread(rows: Tensor, count: int) -> Tensor:
    return spread_out(rows, min(count, rows.shape[1]))


def spread_out(rows: Tensor, count: int) -> Tensor:
    """At most `count` evenly spaced rows."""
    count = max(1, min(count, len(rows)))
    return rows[:: len(rows) // count][:count]
