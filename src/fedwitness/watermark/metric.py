"""The distance in which a mark is kept small: how much a change of weights moves a layer's outputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fedwitness.models.products import product


@dataclass(frozen=True)
class Metric:
    """(I + C / ridge)^-1, where C is the second moment of a layer's inputs, from C's strongest directions."""

    directions: Tensor  # (row width, rank), orthonormal
    energy: Tensor  # in each direction, relative to the mean of C's diagonal
    ridge: float = 1.0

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
        size, width = float(inputs.norm(dim=1).norm()), inputs.shape[1]
        # One step of subspace iteration from the samples themselves: no random start, so it repeats.
        start = _spread(inputs, rank) if start is None else start
        if update is not None and (length := float(update.norm())) > 1e-20:
            rows = update.flatten(1) * (weight * size / length)
            some = _spread(rows, rank // 2)
            start, inputs = torch.cat([_spread(inputs, rank - len(some)), some]), torch.cat([inputs, rows])
        # Not `product`: the weakest directions are near rounding, and its longer sums lose more of them.
        basis = torch.linalg.qr(inputs.T @ (inputs @ start.T)).Q
        projected = product(inputs, basis.T).double()
        energy, rotation = torch.linalg.eigh(projected.T @ projected)
        energy = energy.clamp(min=0) * (width / (size**2 + 1e-30))
        return cls(product(rotation.T.to(basis.dtype), basis).T, energy.to(basis.dtype), ridge)

    @classmethod
    def plain(cls, weight: Tensor) -> Self:
        """The metric that favours no direction of the weight's rows."""
        return cls(weight.new_zeros(weight[0].numel(), 0), weight.new_zeros(0))

    def soften(self, rows: Tensor) -> Tensor:
        """The ridge solve: the change nearest to `rows` that also leaves the outputs nearly alone."""
        if not len(self.energy):
            return rows
        along = product(rows, self.directions.T).mul_(self._damping)
        return product(along, self.directions, rows)

    @cached_property
    def _damping(self) -> Tensor:
        """Minus the share of each direction that is taken out."""
        return -self.energy / (self.energy + self.ridge)

    def steer(self, inputs: Tensor, shifts: Tensor, slack: float) -> Tensor:
        """The smallest dW with inputs @ dW.T close to `shifts`: R' (A C^-1 A' + lambda I)^-1 A C^-1."""
        softened = self.soften(inputs)
        gram = (softened @ inputs.T).double()
        gram.diagonal().add_(slack * gram.diagonal().mean() + 1e-30)
        # The slack keeps it regular. `solve` would check that, and make a GPU wait.
        return torch.linalg.solve_ex(gram, shifts.double())[0].to(inputs.dtype).T @ softened


def _spread(rows: Tensor, count: int) -> Tensor:
    return spread_out(rows, min(count, rows.shape[1]))


def spread_out(rows: Tensor, count: int) -> Tensor:
    """At most `count` evenly spaced rows."""
    count = max(1, min(count, len(rows)))
    return rows[:: len(rows) // count][:count]
