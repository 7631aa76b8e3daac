"""What a site is asked to run, as the site itself finds it in its kit and in each message."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Self, TypeVar

from flwr.app import Message
from pydantic import BaseModel, JsonValue

from fedwitness.client.site import Refusal
from fedwitness.deployment.common.probe import VERSION
from fedwitness.evidence.entries import Digests
from fedwitness.evidence.programs import ROUND_KEY

Values = dict[str, JsonValue]
Value = TypeVar("Value")

# Settings that change by nature: the rounds' numbers, and the keys of Flower's own secure aggregation.
CHANGING = ["rounds", "num?rounds", "num?server?rounds", "*.round", "*.server_round", "*.current?round"]
CHANGING += ["secaggplus_configs.*"]
LONGEST_VALUE = 500  # characters of JSON. A longer value is kept as its digest.
MOST_KEYS, LONGEST_KEY = 2000, 300  # so that a server cannot fill the site's disk with one message


class Work(BaseModel):
    """One message's task: its type, the digests of its code and configuration, and that configuration."""

    type: str
    digests: Digests
    settings: Values  # [training], or an own app's run config
    message: Values  # the rest of the message's config records, as RECORD.KEY
    fedwitness: str = VERSION
    epsilon: float | None = None  # with delta: the budget that the site was under
    delta: float | None = None
    refused: str | None = None  # why it did not run

    @classmethod
    def of(
        cls,
        message: Message,
        digests: Digests,
        settings: Mapping[str, object],
        records: Mapping[str, Mapping[str, object]],
    ) -> Self:
        """Describe the message, or raise Refusal if it cannot be recorded faithfully."""
        told = [
            (f"{name}.{key}", value)
            for name, record in records.items()
            for key, value in record.items()
            if key != ROUND_KEY
        ]
        kind = message.metadata.message_type
        keys = [kind, *settings, *dict(told)]
        if len(keys) > MOST_KEYS or max(map(len, keys)) > LONGEST_KEY:
            raise Refusal(
                f"the message has over {MOST_KEYS} settings, or a name of over {LONGEST_KEY} letters"
            )
        if len(dict(told)) < len(told):  # one would hide the other
            raise Refusal("two of the message's settings have the same name")
        return cls(type=kind, digests=digests, settings=_plain(settings), message=_plain(dict(told)))


def differences(before: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
    """Describe, by its key, each value that was changed, added or removed."""

    def shown(values: Mapping[str, object], key: str) -> str:
        return f"{json.dumps(values[key], ensure_ascii=False, default=str):.80}" if key in values else "unset"

    changed = (key for key in sorted({*before, *now}) if before.get(key) != now.get(key))
    return {key: f"{key} is {shown(now, key)}, not {shown(before, key)}" for key in changed}


def without(values: Mapping[str, Value], patterns: Sequence[str]) -> dict[str, Value]:
    """Leave out the values whose keys match any of the patterns."""
    return {key: each for key, each in values.items() if not any(fnmatchcase(key, p) for p in patterns)}


def _plain(values: Mapping[str, object]) -> Values:
    """Give the values as both JSON and TOML can hold them."""
    plain = {key: _plain_value(value) for key, value in values.items() if value is not None}
    texts = {key: json.dumps(value) for key, value in plain.items()}
    return plain | {key: _hashed(text.encode()) for key, text in texts.items() if len(text) > LONGEST_VALUE}


def _plain_value(value: object) -> JsonValue:
    if isinstance(value, list):
        return [_plain_value(each) for each in value]
    if isinstance(value, bytes):
        return _hashed(value)
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)


def _hashed(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
