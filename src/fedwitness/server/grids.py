"""The views of a Flower grid that `WitnessStrategy` hands to Flower's loop and to the strategy it wraps."""

from collections.abc import Iterable
from typing import Any, cast

from flwr.app import Message
from flwr.serverapp import Grid

from fedwitness.errors import InputError
from fedwitness.server.exchange import exchange


class _GridView:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)


class WindowedGrid(_GridView):
    """Draws messages and hands back replies one by one."""

    def __init__(self, grid: Grid, window: int) -> None:
        super().__init__(grid)
        self._window = window

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return exchange(self.grid, messages, timeout, self._window)


class _WeightlessGrid(_GridView):
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(_checked(messages))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.grid.send_and_receive(_checked(messages), timeout=timeout)


def weightless(grid: Grid) -> Grid:
    """A grid on which a strategy may ask the nodes its own questions, but send them no arrays."""
    return cast(Grid, _WeightlessGrid(grid.grid if isinstance(grid, WindowedGrid) else grid))


def _checked(messages: Iterable[Message]) -> list[Message]:
    messages = list(messages)
    if any(message.has_content() and message.content.array_records for message in messages):
        raise InputError(
            "The strategy sends arrays to the nodes by itself. They would leave unmarked, so it cannot be "
            "wrapped."
        )
    return messages
