"""Views of a Flower grid on which no unmarked array can leave."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedwitness.errors import InputError
from fedwitness.flower.base_grid import GridBase
from fedwitness.flower.records import carries_arrays
from fedwitness.server.exchange import exchange
from fedwitness.wrappers.relays import Tap


class GuardedGrid(GridBase):
    """Refuses to send arrays while `is_barred()`: the strategy's hooks may only ask the nodes questions."""

    def __init__(self, grid: Grid, is_barred: Callable[[], bool], tap: Tap | None = None) -> None:
        self.grid, self._is_barred, self._tap = grid, is_barred, tap

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def set_run(self, run: Any) -> None:
        self.grid.set_run(run)

    @property
    def run(self) -> Any:
        return self.grid.run

    def get_node_ids(self) -> Iterable[int]:
        return self.grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self.grid.get_nodes()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(self._counted(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._heard(self.grid.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._heard(self.grid.send_and_receive(self._counted(messages), timeout=timeout))

    def _counted(self, messages: Iterable[Message]) -> list[Message]:
        checked = list(map(self._checked, messages))
        if self._tap and self._is_barred():
            self._tap.outgoing(checked)
        return checked

    def _heard(self, replies: Iterable[Message]) -> Iterable[Message]:
        return self._tap.answers(replies) if self._tap and self._is_barred() else replies

    def _checked(self, message: Message) -> Message:
        if self._is_barred() and carries_arrays(message):
            raise InputError(
                "The strategy sends arrays to the nodes by itself. They would leave unmarked, so it cannot "
                "be wrapped."
            )
        return message


class SwappingGrid(GuardedGrid):
    """The grid of a strategy's own `start`. It swaps the arrays going out and coming back, and no more."""

    def __init__(
        self,
        grid: Grid,
        is_barred: Callable[[], bool],
        outgoing: Callable[[Iterable[Message], Grid], Iterator[Message]],
        incoming: Callable[[Iterable[Message]], list[Message]],
        window: int,
    ) -> None:
        super().__init__(grid, is_barred)
        self._outgoing, self._incoming, self._window = outgoing, incoming, window

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.grid.push_messages(list(self._outgoing(map(self._checked, messages), self.grid)))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._incoming(self.grid.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        marked = self._outgoing(list(map(self._checked, messages)), self.grid)
        return self._incoming(exchange(self.grid, marked, timeout, self._window))
