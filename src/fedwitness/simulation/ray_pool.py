"""A Grid whose nodes take turns on a pool of Ray workers.

Flower's own pool keeps handing work to dead actors, and holds every message of a round at once.
Here one thread tends each worker, so the server is free to prepare the next message meanwhile.
"""

import copy
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray
from flwr.app import Error, Message
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fedwitness.errors import InputError
from fedwitness.flower._internals import ErrorCode, Run
from fedwitness.simulation.nodes import SimulatedGrid, assign_id, reply_for_exception, reply_past_deadline
from fedwitness.simulation.ray_session import lifelines, why_unreachable

TICK_SECONDS = 0.1
HEALTH_SECONDS = 0.5
CLOSE_SECONDS = 10
START_SECONDS = 300
START_ATTEMPTS = 3

# Starts an actor, and returns it with the future that tells when it has loaded the app.
Launch = Callable[[], tuple[Any, ray.ObjectRef]]


class _Closed(Exception):
    """The grid was closed while a thread waited."""


class RayGrid(SimulatedGrid):
    """Runs each message on the next free Ray worker."""

    def __init__(
        self,
        count: int,
        run: Run,
        launch: Launch,
        workers: int,
        timeout: float,
        on_busy: Callable[[int], None] | None,
    ) -> None:
        """`on_busy` is told how many workers have work, in the thread that pushes and pulls."""
        super().__init__(count, run)
        self._launch, self.workers, self._timeout = launch, workers, timeout
        self._on_busy, self._lifelines = on_busy, lifelines()
        self._changed = threading.Condition()  # guards everything below
        self._queue: dict[str, Message] = {}
        self._awaited: set[str] = set()
        self._replies: dict[str, Message] = {}
        self._busy_nodes: set[int] = set()
        self._ready_workers, self._workers_left = 0, workers
        self._last_ready = self._last_check = time.monotonic()
        self._failure: str | None = None
        self._closed = False
        self._threads = [threading.Thread(target=self._tend, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            if message.metadata.dst_node_id in self._contexts:
                ids.append(assign_id(message))
                with self._changed:
                    self._queue[ids[-1]] = copy.deepcopy(message)  # array bytes are immutable and shared
                    self._awaited.add(ids[-1])
                    self._changed.notify_all()
        self._tell_busy()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._check_health()
        with self._changed:
            replies = [self._replies.pop(each) for each in message_ids if each in self._replies]
        self._tell_busy()
        return replies

    def wait_for_reply(self, message_ids: Iterable[str], seconds: float) -> None:
        """Sleep until one of the messages has a reply to pull, or for `seconds`."""
        ids = set(message_ids)
        with self._changed:
            self._changed.wait_for(lambda: not self._replies.keys().isdisjoint(ids), seconds)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ids = self.push_messages(messages)
        started, missing = time.monotonic(), set(ids)
        replies: list[Message] = []
        while missing and (timeout is None or time.monotonic() - started < timeout):
            self.wait_for_reply(missing, TICK_SECONDS)
            replies += self.pull_messages(missing)
            missing -= {reply.metadata.reply_to_message_id for reply in replies}
        with self._changed:
            for each in missing:
                self._awaited.discard(each)
                self._queue.pop(each, None)
                self._replies.pop(each, None)
        self._tell_busy()
        return replies

    def close(self) -> None:
        with self._changed:
            self._closed, self._failure = True, self._failure or "The simulation has ended."
            self._changed.notify_all()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _tell_busy(self) -> None:
        if self._on_busy:
            self._on_busy(min(self.workers, len(self._awaited)))

    def _check_health(self) -> None:
        now = time.monotonic()
        if not self._failure and now - self._last_check > HEALTH_SECONDS:
            self._last_check = now
            for address in self._lifelines:
                if problem := why_unreachable(address):
                    self._failure = f"Ray at {address} no longer answers: {problem}."
            if not self._ready_workers and now - self._last_ready > START_SECONDS:
                self._failure = f"Ray started no worker in {START_SECONDS} s. Is the cluster busy?"
        if self._failure:
            raise InputError(self._failure)

    def _tend(self) -> None:
        """Keep one worker running and fed, for as long as that is possible."""
        try:
            while self._serve(self._start()):
                pass
        except _Closed:
            pass
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            with self._changed:
                self._workers_left -= 1
                if not self._workers_left:
                    last_line = str(cause).strip().rpartition("\n")[2]
                    self._failure = self._failure or f"No Ray worker can run the clients: {last_line}"

    def _start(self, attempts: int = START_ATTEMPTS) -> Any:
        actor, loaded = self._launch()
        try:
            self._result(loaded)
        except RayError as error:
            if isinstance(error, RayTaskError) or attempts == 1:
                raise
            return self._start(attempts - 1)
        return actor

    def _serve(self, actor: Any) -> bool:
        """Feed a worker until it is lost. Returns whether to replace it."""
        with self._changed:
            self._ready_workers += 1
        try:
            while True:
                replace = self._answer_next(actor)
                if replace is not None:
                    return replace
        finally:
            with self._changed:
                self._ready_workers -= 1
                self._last_ready = time.monotonic()
            ray.kill(actor)

    def _answer_next(self, actor: Any) -> bool | None:
        """None while the worker is fit for more, and otherwise whether to replace it."""
        message = self._take()
        node = message.metadata.dst_node_id
        reply = None
        try:
            self._result(actor.ping.remote())  # a worker that died idle must not cost a reply
            try:
                answer = actor.answer.remote(message, self._contexts[node])
                answered, context, out_of_memory = self._result(answer, self._timeout)
            except GetTimeoutError:
                reply = reply_past_deadline(message, self._timeout)
                return True
            except (RayTaskError, TypeError) as error:  # a message or a context that cannot be pickled
                reply = reply_for_exception(message, getattr(error, "cause", error))
                return None
            except RayError:
                reason = "The Ray worker died while it ran this client."
                reply = Message(Error(ErrorCode.CLIENT_APP_CRASHED, reason), reply_to=message)
                return True
            if out_of_memory and self._retire():
                return False
            reply, self._contexts[node] = answered, context
            return None
        except RayError:
            return True
        finally:
            self._settle(message, reply)

    def _take(self) -> Message:
        """The oldest message whose node is free: a node's context passes from one message to the next."""
        with self._changed:
            while not self._closed:
                for message_id, message in self._queue.items():
                    if message.metadata.dst_node_id not in self._busy_nodes:
                        self._busy_nodes.add(message.metadata.dst_node_id)
                        return self._queue.pop(message_id)
                self._changed.wait()
        raise _Closed

    def _settle(self, message: Message, reply: Message | None) -> None:
        """Hand the reply over or, without one, put the message back at the front."""
        message_id = message.metadata.message_id
        with self._changed:
            self._busy_nodes.remove(message.metadata.dst_node_id)
            if message_id in self._awaited and reply is None:
                self._queue = {message_id: message} | self._queue
            elif message_id in self._awaited and reply is not None:
                assign_id(reply)
                self._awaited.remove(message_id)
                self._replies[message_id] = reply
            self._changed.notify_all()

    def _retire(self) -> bool:
        """Give up a worker, unless it is the last, so that the others have its GPU memory."""
        with self._changed:
            spare = self._workers_left > 1
            self._workers_left -= spare
            return spare

    def _result(self, future: ray.ObjectRef, timeout: float = math.inf) -> Any:
        until = time.monotonic() + timeout
        while not self._closed:
            try:
                return ray.get(future, timeout=TICK_SECONDS)
            except GetTimeoutError:
                if time.monotonic() > until:
                    raise
        raise _Closed
