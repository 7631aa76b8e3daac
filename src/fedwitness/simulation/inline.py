"""A Grid whose nodes run in this process, one message at a time."""

import copy
import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedwitness.flower._internals import Run, simulated_run
from fedwitness.simulation.nodes import (
    SimulatedGrid,
    assign_id,
    call_app,
    reply_for_exception,
    reply_past_deadline,
)


class InlineGrid(SimulatedGrid):
    """Runs the ClientApp as each message is pushed."""

    def __init__(self, client_app: ClientApp, count: int, run: Run, timeout: float = math.inf) -> None:
        super().__init__(count, run)
        self._app, self._timeout = client_app, timeout
        self._replies: dict[str, Message] = {}
        self._turn = threading.Lock()  # Flower's classic server sends from many threads

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            if message.metadata.dst_node_id in self._contexts:
                ids.append(assign_id(message))
                # Copies keep the two sides apart as a network would. Array bytes are immutable and shared.
                self._replies[ids[-1]] = self._deliver(copy.deepcopy(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message: Message) -> Message:
        try:
            with self._turn:
                context = self._contexts[message.metadata.dst_node_id]
                started = time.monotonic()
                reply = copy.deepcopy(call_app(self._app, message, context))
            if time.monotonic() - started > self._timeout:  # in this process, it could not be stopped
                reply = reply_past_deadline(message, self._timeout)
        except Exception as error:
            reply = reply_for_exception(message, error)
        assign_id(reply)
        return reply


@contextmanager
def inline_grid(client_app: ClientApp, count: int, timeout: float = math.inf) -> Iterator[InlineGrid]:
    """Start `count` nodes for any ClientApp. Inside the block, `Message(...)` works as in a ServerApp."""
    with simulated_run() as run:
        yield InlineGrid(client_app, count, run, timeout)
