"""A host and a port, as people type them."""

import ipaddress
import re
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from fedwitness.errors import InputError

DEFAULT_PORT = 9443
HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> Self:
        bare = text.strip().removeprefix("https://").removesuffix("/")
        try:
            parts = urlsplit(f"//{bare}")
            host = (parts.hostname or "").removesuffix(".").encode("idna").decode()
            address = cls(host, default_port if parts.port is None else parts.port)
            if parts.netloc != bare or "@" in bare or not address.port:
                raise ValueError
            if address.ip is None and (not HOST_NAME.fullmatch(host) or host.rpartition(".")[2].isdigit()):
                raise ValueError
        except ValueError:
            raise InputError(
                f"{text!r:.100} is not an address. Write HOST or HOST:PORT, with an IPv6 host in brackets."
            ) from None
        return address

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or bool(self.ip and self.ip.is_loopback)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
