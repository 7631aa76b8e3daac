"""What a rule is given and what it returns."""

from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from fedwitness.tensors import State


@dataclass(frozen=True)
class Update:
    client: str
    examples: int
    weight: float  # what it counts for: its claim, perhaps cut, or its declared size, or 1
    parameters: State  # reply minus copy sent, clipped
    buffers: State  # the same for running statistics and counters, in float64, not clipped


@dataclass(frozen=True)
class Step:
    """What to add to the global model."""

    parameters: State
    buffers: State
    shares: dict[str, float] = field(default_factory=dict)
    facts: dict[str, JsonValue] = field(default_factory=dict)


class Rule(Protocol):
    """Lives for one round."""

    name: str

    def add(self, update: Update) -> None: ...

    def finish(self) -> Step | None:
        """None if there is nothing to aggregate."""
