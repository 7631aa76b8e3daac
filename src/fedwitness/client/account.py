"""A site's privacy account: its budget, and what each round has spent of it."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self
from uuid import uuid4

from filelock import FileLock
from pydantic import AwareDatetime, Field, PositiveFloat, PositiveInt

from fedwitness.client.site import Refusal
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Record
from fedwitness.privacy.renyi import best_order, capacity, noise_within
from fedwitness.randomness import SecretRandom
from fedwitness.settings.privacy import SitePrivacySettings
from fedwitness.settings.task import TrainingSettings
from fedwitness.stored import StoredFile

COUNT_SHARE = 0.02  # of epsilon, for the number of examples: at epsilon 3, that is off by about 17
RATE_STEPS = 2**24  # `uniform_noise` has so many values, so a sampling rate is a whole number of them
DUST = 1e-9  # what the rounding of sums can leave of a budget that is spent
SPENT = "the site's privacy budget is spent"

logger = logging.getLogger(__name__)


class Payment(Record):
    """One round of DP-SGD, and what it costs."""

    time: AwareDatetime
    round: int
    sampling_rate: float = Field(gt=0, le=1)
    noise_multiplier: PositiveFloat
    steps: PositiveInt
    order: float = Field(gt=1)
    cost: PositiveFloat  # at least the Rényi divergence of that order


class Account(StoredFile):
    """A budget and its payments. Everything in it may be shown to the server."""

    id: str
    budget: SitePrivacySettings
    code: str  # the digest of the model's code, on which the guarantee rests
    examples: PositiveInt  # with noise, drawn once. Rates, steps and replies use only this count.
    count_epsilon: PositiveFloat  # what that cost
    payments: list[Payment]

    @classmethod
    def opened(cls, budget: SitePrivacySettings, code: str, examples: int) -> Self:
        """Start an account, by counting the examples with discrete Laplace noise."""
        epsilon, coins = COUNT_SHARE * budget.epsilon, SecretRandom()
        noisy = examples + int(coins.expovariate(epsilon)) - int(coins.expovariate(epsilon))
        noisy = max(noisy, math.ceil(1 / epsilon))  # far too low a count would make the steps far too long
        return cls(
            id=uuid4().hex, budget=budget, code=code, examples=noisy, count_epsilon=epsilon, payments=[]
        )

    @property
    def share_spent(self) -> float:
        """The share of the training's budget that is spent. It is over 1 only if more was spent than that."""
        if not self.payments:
            return 0.0
        whole = self._capacity(self.payments[0].order)
        return math.fsum(each.cost for each in self.payments) / whole if whole > 0 else math.inf

    @property
    def is_spent(self) -> bool:
        return self.share_spent > 1 - DUST

    @property
    def is_overdrawn(self) -> bool:
        """Whether the count or the payments are beyond the budget, as after lowering it too far."""
        return self.share_spent > 1 + DUST or self.budget.epsilon < 2 * self.count_epsilon

    def quote(self, training: TrainingSettings, round: int, rounds_left: int) -> Payment:
        """Price a round at an even share of what is left, or raise Refusal. The noise follows from that."""
        if self.is_spent:
            raise Refusal(SPENT)
        rate = math.ceil(RATE_STEPS * min(training.batch_size, self.examples) / self.examples) / RATE_STEPS
        steps = training.steps or training.epochs * -(-self.examples // training.batch_size)
        if self.payments:
            order = self.payments[0].order
        else:
            order = best_order(self._epsilon, self.budget.delta, rate, steps * rounds_left)
        cost = (1 - self.share_spent) * self._capacity(order) / rounds_left
        if (noise := noise_within(cost, rate, steps, order)) == math.inf:
            raise Refusal("what is left of the site's privacy budget does not last for so many steps")
        return Payment(
            time=datetime.now(UTC),
            round=round,
            sampling_rate=rate,
            noise_multiplier=noise,
            steps=steps,
            order=order,
            cost=cost,
        )

    def __str__(self) -> str:
        budget = self.budget
        return f"{self.share_spent:.0%} of epsilon {budget.epsilon:g} at delta {budget.delta:g} is spent"

    @property
    def _epsilon(self) -> float:
        return self.budget.epsilon - self.count_epsilon

    def _capacity(self, order: float) -> float:
        return capacity(self._epsilon, self.budget.delta, order)


class AccountFiles:
    """One account, kept whole in each of several files, so that losing or restoring one forgets nothing.

    Processes that share the first file take turns.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)

    def exists(self) -> bool:
        """Whether any of the files is there. A folder that is closed to this user holds none."""
        return any(map(os.path.exists, self.paths))

    def read(self) -> Account:
        """Give the account, with every payment that any file holds. Raises InputError if none can be read."""
        copies, faults = list[Account](), list[str]()
        for path in self.paths:
            try:
                copies.append(Account.read(path))
            except InputError as error:
                faults += [str(error)] * os.path.exists(path)  # noqa: PTH110
        if not copies:
            raise InputError(
                f"The privacy account is lost, so this site cannot know what it has spent. "
                f"{' '.join(faults) or f'{self.paths[-1]} is missing.'} Put back its latest version."
            )
        for fault in faults:
            logger.warning("%s The account's other copy is used.", fault)
        payments = sorted({each for copy in copies for each in copy.payments}, key=lambda each: each.time)
        if len({copy.id for copy in copies}) > 1 or len({each.order for each in payments}) > 1:
            raise InputError(
                f"{' and '.join(map(str, self.paths))} are separate privacy accounts of one site, so their "
                "budgets add up. To go on under one of them all the same, remove the other."
            )
        strictest = min(copies, key=lambda copy: (copy.budget.epsilon, copy.budget.delta))
        return strictest.model_copy(update={"payments": payments})

    def write(self, account: Account) -> None:
        """Store the account. Call it within `locked`."""
        for path in self.paths:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            account.write(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.paths[0].parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.paths[0].with_suffix(".lock")):
            yield

    def pay(self, payment: Payment) -> None:
        """Put the payment on the disk, or raise Refusal if the budget no longer covers it."""
        with self.locked():
            account = self.read()
            account.payments.append(payment)
            if account.is_overdrawn or account.payments[0].order != payment.order:
                raise Refusal("another process has spent the site's privacy budget meanwhile")
            self.write(account)
