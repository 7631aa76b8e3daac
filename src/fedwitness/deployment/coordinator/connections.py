"""The public port's connections. Past a limit the oldest is closed, so strangers cannot shut out a site."""

import socket
from collections import Counter
from contextlib import suppress
from typing import Any

# A site has a handful at a time. With these, ten sites and any flood stay within the usual 1,024 open files.
MOST_STRANGERS, MOST_OF_A_SITE = 256, 32

Peer = tuple[str, int]


class LimitedListener(socket.socket):
    """Accepts connections, up to a limit for strangers and for each site.

    A connection is a stranger's until a request on it is signed by a site. For one thread only.
    """

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(fileno=bound.detach())
        self._open: dict[str | None, dict[Peer, socket.socket]] = {None: {}}  # by site, oldest first

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        self._add(None, peer[:2], connection, MOST_STRANGERS)
        return connection, peer

    def recognise(self, peer: Peer, site: str) -> None:
        """Count the peer's connection as that site's from now on."""
        if connection := self._open[None].pop(peer, None):
            self._add(site, peer, connection, MOST_OF_A_SITE)

    def _add(self, owner: str | None, peer: Peer, connection: socket.socket, most: int) -> None:
        live = self._open[owner] = {at: s for at, s in self._open.get(owner, {}).items() if s.fileno() >= 0}
        if len(live) >= most:
            busiest, _ = Counter(host for host, _ in live).most_common(1)[0]
            with suppress(OSError):
                live.pop(next(at for at in live if at[0] == busiest)).shutdown(socket.SHUT_RDWR)
        live[peer] = connection
