"""What a rule is given and what it returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue
from torch import Tensor

from fedwitness.server.noise import BufferInfluence, Influence
from fedwitness.tensors import State

# A rule that is no sum is run again without each group of clients, and each client is charged its group's
# influence. This many runs keep that cheap, and a larger round has the smaller influences to afford it.
MOST_GROUPS = 10


@dataclass(frozen=True)
class Update:
    """One client's clipped changes, with its weight. A look-up may read a tensor from the disk."""

    client: str
    examples: int
    weight: float  # what it counts for: its claim, perhaps cut, or its declared size, or 1
    parameters: Mapping[str, Tensor]  # reply minus copy sent, clipped
    buffers: Mapping[str, Tensor]  # the same for running statistics and counters, in float64, not clipped


@dataclass(frozen=True)
class Step:
    """What to add to the global model, and how much of it each client caused.

    An influence is None where that part needs no more noise. It is worked out only in a run that has noise.
    The round that takes the step replaces the tensors in `parameters`, so as not to hold them twice.
    """

    parameters: State
    buffers: State
    shares: dict[str, float] = field(default_factory=dict)
    facts: dict[str, JsonValue] = field(default_factory=dict)
    influence: Influence | None = lambda client: math.inf
    buffer_influence: Callable[[], BufferInfluence] | None = None
    remembered: Sequence[str] = ()  # further clients, whose earlier updates the rule could have used


class Rule(Protocol):
    """Aggregates the updates of one round."""

    name: str

    def add(self, update: Update) -> None: ...

    def finish(self) -> Step | None:
        """Give the round's step, or None if there is nothing to aggregate."""


@dataclass
class Decided:
    """A rule whose step is known."""

    name: str
    step: Step | None

    def add(self, update: Update) -> None:
        raise AssertionError("the step was decided after the last update")

    def finish(self) -> Step | None:
        return self.step


def groups_of(clients: Sequence[str]) -> Iterator[list[str]]:
    """Split the clients into at most `MOST_GROUPS` groups, by their names alone."""
    names = sorted(clients)
    return (names[first::MOST_GROUPS] for first in range(min(len(names), MOST_GROUPS)))
