"""Ray's token authentication, without which any user of this machine could run code as the operator."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from fedwitness.files import write_atomically
from fedwitness.overrides import environment


@contextmanager
def requiring_token(home: Path) -> Iterator[None]:
    """Make a Ray that is started in the block answer only those who can read a fresh token in `home`.

    This process keeps the token until `forget_token`. No command line or variable holds it.
    """
    write_atomically(path := home / "auth_token", secrets.token_hex(32).encode())
    with environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(path)}):
        os.environ.pop("RAY_AUTH_TOKEN", None)  # a cluster's, which would come first
        forget_token()
        yield


def forget_token() -> None:
    """Makes Ray read its mode and token from the environment again, as it otherwise does only once."""
    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")
