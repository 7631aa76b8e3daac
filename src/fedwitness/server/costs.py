"""Where one round's time and bytes went, for each party."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Costs:
    """Adds up one round's seconds and bytes, for the server and each client."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self.server: dict[str, float] = defaultdict(float)
        self.clients: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @contextmanager
    def spent(self, activity: str) -> Iterator[None]:
        """Add the block's seconds to that activity of the server's."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.server[activity] += time.monotonic() - started

    def moved(self, client: str, sent: int = 0, received: int = 0) -> None:
        """Count bytes of tensors to and from the client, as the server sees them."""
        self.server["bytes_sent"] += sent
        self.server["bytes_received"] += received
        self.clients[client]["bytes_received"] += sent
        self.clients[client]["bytes_sent"] += received

    def summary(self) -> dict[str, Any]:
        """Give the round's totals. Whatever part of the round a party did not work, it waited."""
        seconds = self.seconds

        def with_waiting(party: dict[str, float]) -> dict[str, float]:
            busy = sum(value for key, value in party.items() if not key.startswith("bytes"))
            whole = {**party, "waiting": max(0.0, seconds - busy)}
            return {key: int(v) if key.startswith("bytes") else round(v, 4) for key, v in whole.items()}

        return {
            "server": with_waiting(self.server),
            "clients": {name: with_waiting(party) for name, party in self.clients.items()},
        }
