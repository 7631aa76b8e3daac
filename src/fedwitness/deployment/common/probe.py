"""Asking the server whether it knows a site, and saying what is wrong if that fails."""

import socket
import ssl
from base64 import b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from urllib.request import getproxies

import httpx
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, ValidationError
from socksio import SOCKSError

from fedwitness.deployment.common.address import Address
from fedwitness.deployment.common.kit import Kit
from fedwitness.deployment.common.site_keys import as_pem
from fedwitness.errors import InputError

VERSION, FLOWER = version("fedwitness"), version("flwr")
PROTOCOL = 1
HELLO = "/v1/fleet/hello"
TIMEOUT = 15.0
# Flower's own scheme, so that the gate has one check for every route. Importing the names takes a second.
KEY_HEADER, TIME_HEADER, SIGNATURE_HEADER = "flwr-public-key", "flwr-timestamp", "flwr-signature"
PROCESS_HEADER = "fedwitness-process"  # lets the server see that one kit runs twice
HOST_MISMATCH_CODES, DATE_CODES = (62, 64), (9, 10)  # OpenSSL's X509_V_ERR values


class Outline(BaseModel):
    """Digests by which a site and the server see that they have one task."""

    outline: str  # of the shapes of inputs, outputs and weights
    code: str | None = None
    encoding: str | None = None  # None where labels are numbers

    @classmethod
    def of_app(cls, code: str) -> "Outline":
        """Outline a user's own app by its code alone, since it builds its model by itself."""
        return cls(outline="app", code=code)


class Hello(Outline):
    """The server's answer to a site's greeting."""

    protocol: int = PROTOCOL
    fedwitness: str = VERSION
    flower: str = FLOWER
    delivered: bool  # this site has signed for the final model


class Problem(InputError):
    """What keeps a site from the server, and its fix. It is `lasting` if trying again cannot help."""

    def __init__(self, check: str, what: str, fix: str, lasting: bool = True) -> None:
        super().__init__(f"{what} {fix}")
        self.check, self.what, self.fix, self.lasting = check, what, fix, lasting


def credentials(kit: Kit) -> dict[str, str]:
    """Give the headers by which a site signs a request."""
    now = datetime.now(UTC).isoformat()
    return {
        KEY_HEADER: b64encode(as_pem(kit.description.public_key)).decode(),
        TIME_HEADER: now,
        SIGNATURE_HEADER: b64encode(kit.key.sign(now.encode(), ec.ECDSA(hashes.SHA256()))).decode(),
    }


def greet(kit: Kit) -> Hello | None:
    """Greet the server, or raise Problem. None from a plain Flower SuperLink, which has no such route."""
    try:
        response = httpx.post(
            f"https://{kit.address}{HELLO}",
            headers=credentials(kit) | {PROCESS_HEADER: kit.opening},
            verify=trusting(kit.authority),
            timeout=TIMEOUT,
        )
    except (httpx.TransportError, SOCKSError) as error:
        raise explain(error, kit.address) from error
    except (ValueError, httpx.InvalidURL):  # its text may hold the proxy's password
        what = "The proxy in HTTPS_PROXY or ALL_PROXY is no http, https, socks5 or socks5h address."
        raise Problem("address", what, "Correct it, or unset it.") from None
    if response.status_code == httpx.codes.NOT_FOUND:
        return None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise _refusal(response.text, kit)
    if response.is_error:
        what = f"The server at {kit.address} answers with HTTP status {response.status_code}."
        raise Problem("address", what, "Ask the operator to look at its log.", lasting=False)
    try:
        return Hello.model_validate_json(response.content)
    except ValidationError:
        what = f"The server at {kit.address} gave an answer that fedwitness {VERSION} cannot read."
        raise Problem("versions", what, "Install the version that the server runs.") from None


def check_versions(hello: Hello) -> None:
    """Raise Problem if the server speaks another protocol."""
    if hello.protocol != PROTOCOL:
        what = f"The server runs fedwitness {hello.fedwitness}, which cannot work with {VERSION}."
        raise Problem("versions", what, "Install the version that the server runs.")


def check_outline(server: Outline, site: Outline) -> None:
    """Raise Problem if the site's task is not the server's."""
    fix = (
        "Ask the operator to run `fedwitness provision` with the server's configuration, and send the update."
    )
    if server.outline != site.outline:
        raise Problem("model", "The kit's model is not the one that the server trains.", fix)
    if server.code not in (None, site.code):
        raise Problem("model", "The kit's code is not the code that the server runs.", fix)
    if server.encoding and site.encoding and server.encoding != site.encoding:
        raise Problem(
            "data", "This site has other classes or columns than the server, or another order.", fix
        )


def trusting(authority: Path) -> ssl.SSLContext:
    """Give a TLS context that trusts the federation's authority, and no other."""
    return ssl.create_default_context(cafile=authority)


def explain(error: BaseException, address: Address) -> Problem:
    """Turn a failure to connect into a Problem with a fix."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _certificate_problem(cause, address)
        if isinstance(cause, ssl.SSLError) and cause.reason in (
            "WRONG_VERSION_NUMBER",
            "RECORD_LAYER_FAILURE",
        ):
            return Problem("TLS", f"What listens at {address} does not speak TLS.", "Check the port.")
        if isinstance(cause, socket.gaierror):
            fix = "Check its spelling and this machine's DNS, or give another with --address."
            return Problem("address", f"The name {address.host} does not resolve.", fix, lasting=False)
    reason = str(error).rpartition("] ")[2] or "timed out"
    fix = "Check that `fedwitness server` runs there, and that no firewall blocks the port."
    if {"https", "all"} & getproxies().keys():
        fix += " A proxy is set in HTTPS_PROXY or ALL_PROXY: check it too, or name the server in NO_PROXY."
    return Problem("address", f"Cannot reach {address}: {reason.rstrip('.')}.", fix, lasting=False)


def _certificate_problem(error: ssl.SSLCertVerificationError, address: Address) -> Problem:
    if error.verify_code in HOST_MISMATCH_CODES:
        what = f"The server's certificate is not for {address.host}."
        fix = (
            f"Use the kit's address, or have the operator run `fedwitness provision --alias {address.host}`."
        )
    elif error.verify_code in DATE_CODES:
        what = f"The server's certificate is not valid today: {error.verify_message}."
        fix = "Check this machine's date, or have the operator renew it with `fedwitness provision`."
    else:
        what = f"The certificate at {address} is not from this federation's authority."
        fix = "Check the address, that the kit is this federation's, and that no proxy intercepts TLS."
    return Problem("TLS", what, fix)


def _refusal(reason: str, kit: Kit) -> Problem:
    if reason == "clock":
        what = "This machine's clock is over 5 seconds ahead of the server's, or over 5 minutes behind."
        return Problem("clock", what, "Set both by NTP.", lasting=False)
    if reason == "revoked":
        return Problem("key", f"The server has revoked {kit.name}.", "Ask the operator for a new kit.")
    fix = "Ask the operator to copy the federation's server/ folder to the server again."
    return Problem("key", f"The server does not know the key of {kit.name}.", fix)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
