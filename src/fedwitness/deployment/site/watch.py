"""Keeping in touch with the server, which a SuperNode would try to reach for ever without a word."""

import threading
import time
from collections.abc import Callable

from fedwitness.deployment.common.probe import Problem, check_outline, check_versions, greet
from fedwitness.deployment.site.recipient import Recipient
from fedwitness.errors import InputError

FIRST_PATIENCE, PATIENCE = 120.0, 86400.0
LAST_PATIENCE = 30.0  # with the final model in hand, only the receipt is at stake
EVERY_SECONDS, EAGER_SECONDS, REMIND_SECONDS = 5.0, 0.5, 60.0


class Watch(threading.Thread):
    """Watches the server, and sets `ended` when the site should stop, with `error` if it failed."""

    def __init__(
        self, participant: Recipient, patience: float | None, known_server: bool, say: Callable[[str], None]
    ) -> None:
        super().__init__(name="watch", daemon=True)
        self._participant, self._kit, self._say = participant, participant.kit, say
        self._patience, self._known_server = patience, known_server
        self.reachable, self.ended = threading.Event(), threading.Event()
        self.on_end: Callable[[], None] = lambda: None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self._keep_in_touch()
        except Exception as error:
            self.error = error
        self.ended.set()
        self.on_end()

    def _keep_in_touch(self) -> None:
        heard, complaint, complained = time.monotonic(), "", 0.0
        while not self.ended.is_set():
            try:
                if self._is_done():
                    return
                heard, complaint = time.monotonic(), ""
            except Problem as problem:
                self.reachable.clear()
                silence = time.monotonic() - heard
                if self._participant.final_model and silence >= min(LAST_PATIENCE, self._limit):
                    return
                if self._participant.disk_is_full:
                    raise InputError(
                        f"The disk that holds {self._participant.out} is full, so this site could not keep "
                        "what it was sent, and the server has stopped. Make room, and start both again."
                    ) from None
                if problem.lasting:
                    raise
                if silence >= self._limit:
                    raise InputError(
                        f"{problem} Gave up after {silence:.0f} s; --patience sets that."
                    ) from None
                if not complaint or time.monotonic() - complained > REMIND_SECONDS:
                    complaint, complained = problem.what, time.monotonic()
                    self._say(f"{problem} Trying for another {self._limit - silence:.0f} s.")
            self._pause()

    def _is_done(self) -> bool:
        hello = greet(self._kit)
        if hello:
            check_versions(hello)
            check_outline(hello, self._participant.outline)
        if not self.reachable.is_set():
            self._say(f"Connected to {self._kit.address} as {self._kit.name}.")
            self._known_server = True
            self.reachable.set()
        return bool(hello and hello.delivered)

    def _pause(self) -> None:
        until = time.monotonic() + EVERY_SECONDS
        while not self.ended.wait(EAGER_SECONDS) and time.monotonic() < until:
            if self._participant.final_model or not self.reachable.is_set():
                return

    @property
    def _limit(self) -> float:
        if self._patience is not None:
            return self._patience
        return PATIENCE if self._known_server else FIRST_PATIENCE
