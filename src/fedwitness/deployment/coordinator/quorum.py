"""Repeating a round that too few sites answered."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from fedwitness.deployment.coordinator.attendance import Attendance
from fedwitness.errors import InputError
from fedwitness.server.rounds import Round

MAX_ATTEMPTS = 5  # at one round, and at handing one site the final model
RETRY_SECONDS = 2.0

Outcome = TypeVar("Outcome")

logger = logging.getLogger(__name__)


class TooFewUpdates(InputError):
    """A round has fewer usable updates than its quorum."""

    def __init__(self, text: str, number: int) -> None:
        super().__init__(text)
        self.number = number


def require_quorum(round: Round, asked: int, attendance: Attendance, per_round: int | None) -> None:
    """Raise TooFewUpdates if the round lacks its quorum. A private round never does."""
    round.drop_unanswered()
    usable, needed = asked - len(round.dropped), attendance.quorum(per_round)
    needed = min(needed, per_round or needed)
    # Under [privacy] a round ends in the same way however many reply, or that would tell of them.
    if usable < needed and not round.issuer.run.settings.privacy:
        reasons = "".join(f" {client}: {reason}." for client, reason in list(round.dropped.items())[:3])
        text = f"Round {round.number} got {usable} of the {needed} updates it needs.{reasons}"
        raise TooFewUpdates(text, round.number)


def until_quorate(attempt: Callable[[], Outcome], sleep: Callable[[float], None] = time.sleep) -> Outcome:
    """Repeat `attempt` while it raises TooFewUpdates, up to `MAX_ATTEMPTS` times a round."""
    failures = Counter[int]()
    while True:
        try:
            return attempt()
        except TooFewUpdates as error:
            failures[error.number] += 1
            if failures[error.number] == MAX_ATTEMPTS:
                raise InputError(
                    f"{error} That happened {MAX_ATTEMPTS} times. Mend the cause and start the server again: "
                    "it resumes."
                ) from None
            logger.warning("%s It will be repeated.", error)
            sleep(RETRY_SECONDS * failures[error.number])
