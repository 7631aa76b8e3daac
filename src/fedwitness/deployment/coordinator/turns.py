"""Jobs that compute one at a time, and wait all at once."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")


class Stopped(BaseException):
    """Ends a job that was interrupted."""


class Turns:
    """Runs jobs in threads, each only until it sleeps.

    Torch's global state is not safe to share, and memory would grow with the jobs.
    """

    def __init__(self) -> None:
        self._turn, self._stopping = threading.Lock(), threading.Event()

    def sleep(self, seconds: float) -> None:
        """Let other jobs run for that long. Raises Stopped after an interrupt."""
        self._turn.release()
        self._stopping.wait(seconds)
        self._turn.acquire()
        if self._stopping.is_set():
            raise Stopped

    def run(self, jobs: Sequence[Callable[[], Result]]) -> list[Future[Result]]:
        """Run the jobs until all have ended, in whatever way. An interrupt ends each at its next sleep."""

        def in_turn(job: Callable[[], Result]) -> Result:
            with self._turn:
                self.sleep(0)
                return job()

        with ThreadPoolExecutor(len(jobs), "turn") as threads:
            try:
                futures = [threads.submit(in_turn, job) for job in jobs]
                wait(futures)
            finally:
                self._stopping.set()
        return futures
