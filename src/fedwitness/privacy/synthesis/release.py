"""The one place where the teachers' votes cross to a generator: under noise, and counted."""

import math

from torch import Tensor

from fedwitness.privacy.accounting import epsilon_spent, noise_for_budget
from fedwitness.privacy.synthesis.job import Guarantee
from fedwitness.privacy.topagg import Votes, noisy_tally, sensitivity


class Releases:
    """A budget spread evenly over `queries` tallies of `top_k` signs from each teacher."""

    def __init__(self, epsilon: float, delta: float, queries: int, top_k: int, teachers: int) -> None:
        self._delta, self._top_k, self._teachers = delta, top_k, teachers
        self.queries, self.asked = queries, 0
        self.multiplier = noise_for_budget(epsilon, queries, delta)
        self.sigma = self.multiplier * sensitivity(top_k)

    def release(self, votes: Votes, dimension: int) -> Tensor:
        """The noisy tallies. Each position between the votes' first and last axes is paid for as a query."""
        teachers, *batch, signs = votes.indices.shape
        if (teachers, signs) != (self._teachers, self._top_k):
            raise ValueError(f"the noise is for {self._top_k} signs from each of {self._teachers} teachers")
        if self.asked + math.prod(batch) > self.queries:
            raise ValueError(f"the budget pays for {self.queries} queries")
        self.asked += math.prod(batch)
        return noisy_tally(votes, dimension, self.sigma)

    @property
    def guarantee(self) -> Guarantee:
        """The privacy that the queries so far have spent."""
        spent = epsilon_spent(self.multiplier, self.asked, self._delta)
        return Guarantee(spent, self._delta, self._top_k, self.sigma, self.asked, self._teachers)
