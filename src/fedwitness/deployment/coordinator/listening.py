"""Serving an ASGI app from a background thread."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from fedwitness.deployment.common.address import Address
from fedwitness.errors import InputError

CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"


def bind(address: Address) -> socket.socket:
    """Open a listening socket at the address."""
    everywhere = address.host == "::"
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, dualstack_ipv6=everywhere)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {address}: {reason}. Stop what uses it, or choose another."
        ) from error


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, tls: tuple[Path, Path] | None = None) -> Iterator[None]:
    """Serve the app for the length of the block. `tls` is a certificate and its key."""
    config = uvicorn.Config(
        app,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
        ssl_ciphers=CIPHERS,
        loop="asyncio",  # uvloop would go past the listener's own `accept`
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise InputError(
            f"The server's certificate and key cannot be used: {error}. Delete the certificate, and run "
            "`fedwitness provision` for a new one."
        ) from error
    if tls and config.ssl:
        _follow_renewals(config.ssl, *tls)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="listener", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _follow_renewals(first: ssl.SSLContext, certificate: Path, key: Path) -> None:
    """Each handshake gets the pair that is on the disk, or the last whole one while it is being replaced."""
    current, loaded = first, b""

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal current, loaded
        with suppress(OSError):
            if (content := certificate.read_bytes()) != loaded:
                renewed = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                renewed.set_ciphers(CIPHERS)
                renewed.load_cert_chain(certificate, key)
                current, loaded = renewed, content
        connection.context = current

    first.sni_callback = choose
