"""Ctrl-C and SIGTERM, arranged so that clean-up always runs to its end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], None]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold both signals until the block ends. Handlers that the block installs are undone."""
    held: list[int] = []
    try:
        with _handling((signal.SIGINT, signal.SIGTERM), lambda number, _: held.append(number)):
            yield
    finally:
        for number in held[:1]:
            signal.raise_signal(number)


@contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, unless the program has a handler of its own.

    Service managers and Docker stop a program this way, and a container's process 1 would ignore it.
    """
    unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with _handling((signal.SIGTERM,) if unhandled else (), _exit):
        yield


def _exit(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _handling(numbers: tuple[int, ...], handler: Handler) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if allowed}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
