"""A language model served over OpenAI's API, for chat or for completions."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
from pydantic import BaseModel, Field, ValidationError

from fedwitness.errors import InputError
from fedwitness.verification.blackbox import wire
from fedwitness.verification.blackbox.transport import Refusal, Transport, address
from fedwitness.verification.text.transcript import (
    Exchange,
    Logprobs,
    MaybeText,
    Message,
    Prompt,
    Text,
    as_prompt,
    read_prompts,
    read_transcript,
)

CHAT, COMPLETIONS = "/chat/completions", "/completions"
MOST_REPLY_TOKENS, MOST_PARALLEL = 4096, 64
CHAT_RIVALS, COMPLETION_RIVALS = 20, 5  # the most that the API allows
OF_THE_PROMPT = {400, 413, 422}  # as for one that is too long, or that a filter stops
MOST_REFUSALS = 5  # in a row: then the fault is not the prompts'
SHORTEST_SECRET = 8  # servers without keys are given a word as one, and replies may hold that by chance

logger = logging.getLogger(__name__)


class _Said(BaseModel):
    content: MaybeText = ""  # null beside a refusal or a tool call


class _Choice(BaseModel):
    message: _Said | None = None
    text: Text | None = None
    finish_reason: Text | None = None
    logprobs: Logprobs = None


class _Reply(BaseModel):
    choices: list[_Choice] = Field(fail_fast=True)


class TextEndpoint:
    """A language model served over OpenAI's API. Only that address is contacted.

    Args:
        url: The API's base, such as `https://HOST/v1`, for chat. Add `/completions` for completions.
        model: The name under which it is served.
        reply_tokens: The most tokens to ask for in one reply.
        logprobs: Ask for log-probabilities too. Fewer tokens then do, but the requests stand out.
        parallel: How many prompts to send at once.
        timeout: As for `Endpoint`.
        retries: As for `Endpoint`.
        token_env: As for `Endpoint`.
        token_header: As for `Endpoint`.
        headers: As for `Endpoint`.
        ca_file: As for `Endpoint`.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        reply_tokens: int = 128,
        logprobs: bool = False,
        parallel: int = 1,
        timeout: float = 30.0,
        retries: int = 3,
        token_env: str | None = None,
        token_header: str | None = None,
        headers: Mapping[str, str] | None = None,
        ca_file: str | Path | None = None,
    ) -> None:
        if not 1 <= reply_tokens <= MOST_REPLY_TOKENS:
            raise InputError(f"A reply may be asked to have from 1 to {MOST_REPLY_TOKENS:,} tokens.")
        if not 1 <= parallel <= MOST_PARALLEL:
            raise InputError(f"From 1 to {MOST_PARALLEL} prompts may be sent at once.")
        self._transport = Transport(_route(url), timeout, retries, token_env, ca_file, token_header, headers)
        self.url, self.model, self.parallel = self._transport.url, model, parallel
        self._is_chat = self.url.endswith(CHAT)
        self._options: dict[str, Any] = {"model": model, "max_tokens": reply_tokens}
        if logprobs and self._is_chat:
            self._options |= {"logprobs": True, "top_logprobs": CHAT_RIVALS}
        elif logprobs:
            self._options["logprobs"] = COMPLETION_RIVALS

    def ask(self, prompts: Path | Iterable[Any], transcript: str | Path | None = None) -> "Interview":
        """The exchanges for `trace_text`. Each prompt is sent only when the trace needs more text.

        Args:
            prompts: A file's `Path`, or strings and lists of chat messages. They are asked in order.
            transcript: The file that takes every exchange, and whose earlier ones are not asked again. By
                default it is in the current folder, and named after the address and the model.
        """
        try:
            given = (
                read_prompts(Path(prompts)) if isinstance(prompts, str | Path) else map(as_prompt, prompts)
            )
            shaped = [self._shaped(prompt) for prompt in given]
        except ValueError as error:
            raise InputError(f"A prompt cannot be sent: {error}.") from None
        digest = hashlib.sha256(f"{self.url} {self.model}".encode(errors="replace")).hexdigest()
        return Interview(self, shaped, Path(transcript or f"transcript-{digest[:8]}.jsonl"))

    def exchange(self, prompt: Prompt) -> Exchange:
        """Send one prompt. A reply that holds no text, such as a refusal, is an empty one."""
        asked = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(map(dict, prompt))}
        options = self._options  # another thread may replace them
        body = wire.Message(json.dumps(options | asked).encode(), {"Content-Type": "application/json"})
        try:
            content = self._transport.request("", body).content
        except Refusal as refusal:
            # OpenAI has renamed the limit, and its newer models refuse the name that all other servers know.
            if "max_completion_tokens" not in refusal.reason or "max_tokens" not in options:
                raise
            self._options = {key.replace("max_", "max_completion_"): value for key, value in options.items()}
            return self.exchange(prompt)
        choice = self._first_choice(
            self._transport.without_token(content.decode(errors="replace"), SHORTEST_SECRET)
        )
        return Exchange(
            prompt=prompt,
            reply=choice.message.content if choice.message else choice.text or "",
            logprobs=choice.logprobs,
            finish_reason=choice.finish_reason,
            url=self.url,
            model=self.model,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def _shaped(self, prompt: Prompt) -> Prompt:
        if isinstance(prompt, str):
            return [Message(role="user", content=prompt)] if self._is_chat else prompt
        if not self._is_chat:
            raise ValueError(f"chat messages go to {CHAT}, and the address is for completions")
        return prompt

    def _first_choice(self, text: str) -> _Choice:
        try:
            return next(iter(_Reply.model_validate(json.loads(text)).choices), _Choice())
        except (ValidationError, ValueError, RecursionError):
            words = self._transport.quote(text)
            raise InputError(f"{self.url} does not answer as OpenAI's API does. It said: {words}") from None


@dataclass(frozen=True)
class Interview:
    """The exchanges that a transcript holds, and then those for the prompts that it lacks.

    The prompts and their order are fixed before any is sent, so no score can shape what is asked.
    """

    endpoint: TextEndpoint
    prompts: list[Prompt]
    transcript: Path

    def __iter__(self) -> Iterator[Exchange]:
        saved = read_transcript(self.transcript) if self.transcript.exists() else []
        if any((each.url, each.model) != (self.endpoint.url, self.endpoint.model) for each in saved):
            raise InputError(
                f"{self.transcript} is not this server's and model's. Give another --transcript."
            )
        self._append(b"")  # so that a file that cannot be written costs no query
        yield from saved
        count, refusals, lacking = len(saved), list[Refusal](), self._lacking(saved)
        while wave := list(islice(lacking, self.endpoint.parallel)):
            with ThreadPoolExecutor(len(wave)) as pool:
                replies = [(number, pool.submit(self.endpoint.exchange, prompt)) for number, prompt in wave]
            exchanges = [reply.result() for _, reply in replies if not reply.exception()]
            self._append(
                b"".join(f"{each.model_dump_json(exclude_none=True)}\n".encode() for each in exchanges)
            )
            count += len(exchanges)
            for number, reply in replies:
                try:
                    reply.result()
                    refusals = []
                except InputError as error:
                    is_last = len(refusals) == MOST_REFUSALS
                    if is_last or not isinstance(error, Refusal) or error.status not in OF_THE_PROMPT:
                        resume = (
                            f" The {count:,} exchanges so far are in {self.transcript}: run again to go on."
                        )
                        raise InputError(f"{error}{resume * bool(count)}") from None
                    logger.warning("Prompt %d was refused, with %s", number, error.reason)
                    refusals.append(error)
            yield from exchanges
        if refusals and not count:
            raise refusals[-1]

    def _lacking(self, saved: list[Exchange]) -> Iterator[tuple[int, Prompt]]:
        """The prompts with their numbers, less one for each saved exchange."""
        answered = Counter(repr(each.prompt) for each in saved)
        for number, prompt in enumerate(self.prompts, 1):
            answered[repr(prompt)] -= 1
            if answered[repr(prompt)] < 0:
                yield number, prompt

    def _append(self, line: bytes) -> None:
        try:
            with self.transcript.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                is_open_line = file.read(1) not in (b"", b"\n")  # as an editor may leave the last one
                file.write(b"\n" * (is_open_line and bool(line)) + line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"Cannot write {self.transcript}: {error.strerror}.") from None


def _route(text: str) -> httpx.URL:
    url = address(text, "https://HOST/v1")
    path = re.sub(r"/+$", "", url.raw_path.decode()) or "/v1"
    return url.copy_with(raw_path=(path if path.endswith(COMPLETIONS) else path + CHAT).encode())
