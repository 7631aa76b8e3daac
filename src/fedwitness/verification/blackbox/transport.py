"""HTTP to one address that is not trusted: bounded in time, size and retries."""

import ipaddress
import os
import re
import ssl
import threading
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from time import monotonic, sleep, time

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from fedwitness.errors import InputError
from fedwitness.verification.blackbox.wire import Message

MAX_REPLY_BYTES = 16 << 20
MAX_RETRIES = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0
PASSING_TROUBLE = {408, 429, 500, 502, 503, 504}
# These would change where a request goes, or how it and its reply are framed.
OWN_HEADERS = {"host", "accept-encoding", "connection", "content-length", "content-type", "transfer-encoding"}


class Refusal(InputError):
    """The server answered, with a status other than 200."""

    def __init__(self, url: str, status: int, words: str, pause: float) -> None:
        self.status, self.pause, self.reason = status, pause, f"status {status}: {words}"
        super().__init__(f"{url} answered with {self.reason}")


class Transport:
    """Sends requests to the address that the user named, through no redirect and no proxy."""

    def __init__(
        self,
        url: httpx.URL,
        timeout: float,
        retries: int,
        token_env: str | None,
        ca_file: str | Path | None,
        token_header: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if not 0 < timeout <= 86_400 or not 0 <= retries <= MAX_RETRIES:
            raise InputError(
                f"The time-out must be above 0 and at most a day, and the retries from 0 to {MAX_RETRIES}."
            )
        self.url, self._timeout, self._retries = str(url), timeout, retries
        self._token = None if token_env is None else _token(token_env, url)
        self._headers = _headers(headers or {}, self._token, token_header)
        try:
            self._tls = (
                ssl.create_default_context(cafile=ca_file) if url.scheme == "https" or ca_file else None
            )
        except OSError as error:
            raise InputError(f"Cannot read certificates from {ca_file}: {error.strerror}.") from None

    def request(self, suffix: str, body: Message | None) -> Message:
        """GET the address or, with a body, POST to it. Trouble that may pass is retried."""
        attempts = self._retries + 1
        retrying = Retrying(
            sleep, stop_after_attempt(attempts), _pause, retry_if_exception(_may_pass), reraise=True
        )
        try:
            return retrying(self._attempt, f"{self.url}{suffix}", body)
        except httpx.RequestError as error:
            reason = self.quote(str(error))
            raise InputError(f"No answer from {self.url} (attempts: {attempts}): {reason}") from None

    def quote(self, text: str) -> str:
        """The server's words, made safe to show."""
        return "".join(c if c.isprintable() else " " for c in self.without_token(text)[:300])

    def without_token(self, text: str, shortest: int = 0) -> str:
        """The server's words, less the token if it repeated that, and the token has at least that length."""
        if self._token and len(self._token) >= shortest:
            for form in (self._token, self._token.replace("/", "\\/")):  # JSON may escape a slash
                text = text.replace(form, "[token]")
        return text

    def _attempt(self, url: str, body: Message | None) -> Message:
        # An empty context trusts nobody, and saves loading the system's certificates for plain HTTP.
        tls = self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        deadline = monotonic() + self._timeout
        with httpx.Client(
            headers=self._headers, timeout=self._timeout, verify=tls, trust_env=False
        ) as client:
            # httpx times each read alone, so a server that trickles bytes could hold us for ever.
            watchdog = threading.Timer(self._timeout, client.close)
            watchdog.start()
            try:
                with (
                    client.stream("POST", url, content=body.content, headers=body.headers)
                    if body
                    else client.stream("GET", url)
                ) as response:
                    content = self._content(response)
            except httpx.RequestError:
                if monotonic() < deadline:
                    raise
                raise httpx.TimeoutException(f"it took more than {self._timeout:g} seconds.") from None
            finally:
                watchdog.cancel()
        if response.status_code != 200:
            raise self._refusal(response, content)
        return Message(bytes(content), response.headers)

    def _content(self, response: httpx.Response) -> bytearray:
        content = bytearray()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > MAX_REPLY_BYTES:
                raise InputError(
                    f"The reply from {self.url} is larger than {MAX_REPLY_BYTES >> 20} MiB. "
                    "Try a smaller batch size or shorter replies, or name one output."
                )
        return content

    def _refusal(self, response: httpx.Response, content: bytearray) -> Refusal:
        status, words = response.status_code, self.quote(content.decode(errors="replace"))
        if response.has_redirect_location:
            words = (
                f"it redirects to {self.quote(response.headers['location'])}, and no redirect is followed."
            )
        elif status in (401, 403) and not self._token:
            words += " If it needs a token, name the variable that holds it with --token-env."
        return Refusal(self.url, status, words, _asked_pause(response.headers))


def address(text: str, form: str) -> httpx.URL:
    """Check an address, which should look like `form`. No message repeats it: it may hold a password."""
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.userinfo or url.query:
        raise InputError("The address may hold no password and no query. Give a token with --token-env.")
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(f"An endpoint's address looks like {form}.")
    return url.copy_with(fragment=None)


def _headers(given: Mapping[str, str], token: str | None, token_header: str | None) -> dict[str, str]:
    """The headers of every request. No message repeats a value, or a name that may be one."""
    if token_header is not None and token is None:
        raise InputError("--token-header needs --token-env, the variable that holds the token.")
    headers = {name.lower(): value.strip() for name, value in given.items()}
    if "authorization" in headers:
        raise InputError("Give a token with --token-env, which keeps it off the command line.")
    if token:
        headers[(token_header or "authorization").lower()] = token if token_header else f"Bearer {token}"
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"[ -~]+", value)):
            raise InputError('A header looks like "X-Project: audit", in plain ASCII and on one line.')
        if name in OWN_HEADERS:
            raise InputError(f"The header {name} cannot be changed.")
    return headers | {"accept-encoding": "identity"}  # a compressed reply could be of any size


def _may_pass(error: BaseException) -> bool:
    return (
        error.status in PASSING_TROUBLE
        if isinstance(error, Refusal)
        else isinstance(error, httpx.RequestError)
    )


def _pause(state: RetryCallState) -> float:
    """A pause that doubles with each attempt, or the server's if that is longer, up to a limit."""
    error = state.outcome and state.outcome.exception()
    asked = error.pause if isinstance(error, Refusal) else 0.0
    return min(max(wait_exponential(FIRST_PAUSE)(state), asked), LONGEST_PAUSE)


def _asked_pause(headers: httpx.Headers) -> float:
    """The seconds that Retry-After asks for. A date is read on the server's clock, which may not be ours."""
    retry_after = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    until = _moment(retry_after)
    return until - (_moment(headers.get("date", "")) or time()) if until else 0


def _moment(date: str) -> float | None:
    try:
        fields = parsedate_tz(date)
        return fields and float(mktime_tz(fields))
    except (ValueError, OverflowError):
        return None


def _token(variable: str, url: httpx.URL) -> str:
    token = os.environ.get(variable, "").strip().removeprefix("Bearer ")
    if not token:  # the name is not repeated: it may be the token itself, given by mistake
        raise InputError(
            "The environment variable named for the token is not set. Give its name, not its value."
        )
    if not re.fullmatch(r"[!#-\[\]-~]+", token):
        raise InputError("The token holds a space, a quote or another character that no bearer token has.")
    if url.scheme != "https" and not _is_loopback(url.host):
        raise InputError("A token is sent only over https, or to this machine.")
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
