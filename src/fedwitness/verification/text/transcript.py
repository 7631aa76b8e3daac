"""Prompts and replies, and the files that hold them: one JSON object a line."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from fedwitness.errors import InputError
from fedwitness.files import reading

MOST_BYTES = 256 << 20  # many times the longest text that is read, with its log-probabilities
REPLY_KEYS = ("reply", "completion", "response")

_Line = TypeVar("_Line")


def _plain(content: Any) -> Any:
    """A message's content as one string. Half a surrogate pair, which a cut reply may end in, is left out."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        content = "".join(part["text"] for part in parts)
    return content.encode(errors="ignore").decode() if isinstance(content, str) else content


Text = Annotated[str, BeforeValidator(_plain), Field(strict=True)]
MaybeText = Annotated[str, BeforeValidator(lambda each: "" if each in (None, []) else _plain(each))]


class Message(BaseModel):
    """One turn of a chat."""

    role: Text
    content: MaybeText


Prompt = Text | Annotated[list[Message], Field(min_length=1, fail_fast=True)]


def _as_top(given: Any) -> Any:
    """Rivals by their text, less those to which a server gives no chance: as null, or as -9999."""
    match given:
        case [*rivals] if all(isinstance(r, dict) and isinstance(r.get("token"), str) for r in rivals):
            given = {rival["token"]: rival.get("logprob") for rival in rivals}
    if not isinstance(given, dict):
        return given or {}
    return {token: p for token, p in given.items() if isinstance(p, int | float) and -1e3 < p <= 0}


class Rivals(BaseModel):
    """One token of a reply as the server split it, and the log-probabilities of the likeliest there."""

    token: Text
    top: Annotated[dict[Text, float], BeforeValidator(_as_top)] = Field(
        {}, validation_alias=AliasChoices("top", "top_logprobs")
    )


def _by_token(given: Any) -> Any:
    """One item for each token, from either of the forms that OpenAI's API has."""
    match given:
        case {"tokens": [*tokens], "top_logprobs": [*tops]}:
            return [{"token": token, "top": top} for token, top in zip(tokens, tops, strict=False)] or None
        case dict():
            return given.get("content") or None
    return given or None


Logprobs = Annotated[Annotated[list[Rivals], Field(fail_fast=True)] | None, BeforeValidator(_by_token)]


class Exchange(BaseModel):
    """A prompt and its reply. The rest is what a server or the trace recorded with them."""

    prompt: Prompt
    reply: MaybeText
    logprobs: Logprobs = None
    finish_reason: Text | None = None
    url: Text | None = None
    model: Text | None = None
    time: Any = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_forms(cls, given: Any) -> Any:
        if isinstance(given, tuple | list) and len(given) == 2:
            return {"prompt": given[0], "reply": given[1]}
        if not isinstance(given, dict):
            return given
        prompt = {"prompt": given["messages"]} if "messages" in given else {}
        reply = next(({"reply": given[key]} for key in REPLY_KEYS if key in given), {})
        match prompt, reply:
            case {"prompt": [*earlier, {"role": "assistant", "content": last}]}, _ if not reply:
                prompt, reply = {"prompt": earlier}, {"reply": last}
        return given | prompt | reply


def as_exchange(given: Any) -> Exchange:
    """Read a (prompt, reply) pair, or a line's object. Raises ValueError, with what is wrong."""
    try:
        return Exchange.model_validate(given)
    except ValidationError as error:
        place = next(iter(error.errors()[0]["loc"]), None)
    if place in (None, "prompt", "reply"):
        raise ValueError("it needs a prompt, as text or as a list of chat messages, and a reply as text")
    raise ValueError(f"its {place} cannot be read")


def read_transcript(path: Path) -> list[Exchange]:
    """The file's exchanges. Raises InputError, with the number of the first line that holds none."""
    return list(_lines(path, lambda line: as_exchange(_parsed(line))))


def read_prompts(path: Path) -> list[Prompt]:
    """A prompt from each line: its text, or in a .jsonl file a string, `prompt` or `messages`."""
    prompts = list(_lines(path, _json_prompt if path.suffix.lower() in (".jsonl", ".json") else str.strip))
    if not prompts:
        raise InputError(f"{path} holds no prompt.")
    return prompts


def as_prompt(given: Any) -> Prompt:
    """Read a prompt. Raises ValueError, with what is wrong."""
    try:
        return _PROMPT.validate_python(given)
    except ValidationError:
        raise ValueError("a prompt is text, or a list of chat messages with a role and content") from None


def sha256_of(path: Path) -> str:
    """The file's digest."""
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_PROMPT: TypeAdapter[Prompt] = TypeAdapter(Prompt)


def _json_prompt(line: str) -> Prompt:
    given = _parsed(line)
    return as_prompt(given.get("messages", given.get("prompt")) if isinstance(given, dict) else given)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON, or is cut short. Each line holds one whole object") from None


def _lines(path: Path, read: Callable[[str], _Line]) -> Iterator[_Line]:
    with reading(path), path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20} MiB.")
    encoding = json.detect_encoding(content)  # PowerShell writes UTF-16, and Notepad a byte order mark
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {number}: it is not Unicode text. Save the file as UTF-8.") from None
    # Not `splitlines`: JSON's strings may hold the other characters that it splits at.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if line.strip():
                yield read(line)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
