"""The count, in bits, of what a wrapped app hears from clients and of what it passes on to them.

An app could hand one client's metrics to another, and with them a part of that client's code. What it relays
is no more than either count. Each count is the length of a code from which the values can be read back.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import Message

from fedwitness.evidence.entries import Relay
from fedwitness.server.issuer import Issuer
from fedwitness.tensors import State, size_in_bytes
from fedwitness.wrappers.packing import UNSTORABLE, pack
from fedwitness.wrappers.stowaways import refuse_stowaways

POSITION_BITS = 24  # say which of a run's batches of messages it is that differs from the last of its kind


class Relays:
    """Counts and records the bits that an app hears from clients, and passes on."""

    def __init__(self, issuer: Issuer) -> None:
        self._issuer, self._run = issuer, issuer.run
        self._heard: dict[str, int | None] = {}
        self._replies: dict[tuple[str, str], bytes] = {}  # the last of each client and kind, and of each kind
        self._batches: dict[str, bytes] = {}  # the last of each kind, and of all

    def hear(self, client: str, kind: str, content: Any) -> None:
        """Count what the app gets of a reply, apart from the model's arrays. `record` must follow."""
        known = self._replies.get(("", kind), b"") + self._replies.get((client, kind), b"")
        text, bits = _measured(content, known)
        self._replies[client, kind] = self._replies["", kind] = text
        before = self._heard.get(client, 0)
        self._heard[client] = None if bits is None or before is None else before + bits

    def hear_updates(self, clients: Iterable[str]) -> None:
        """Count these clients' updates as heard whole, with no noise on them. `record` must follow."""
        self._heard |= dict.fromkeys(clients)

    def record(self, round: int) -> None:
        """Put what was heard in the ledger, before the app can act on it."""
        heard, self._heard = self._heard, {}
        if self._run.settings.privacy:  # a reply's length tells of its client's data, with no noise
            heard = dict.fromkeys(heard)
        if heard and self._run.layout:
            self._run.record(Relay(round=round, heard=heard))

    def passing(self, round: int, kind: str, contents: Mapping[str, Any], chosen: bool) -> None:
        """Record a batch of messages that is about to leave, unless it only repeats the last of its kind.

        `contents` has what each client is told beside its copy. `chosen` says that the app picked them.
        """
        if not contents or not self._run.layout:
            return
        refuse_stowaways(contents, self._issuer)
        told = [_without_round(each, round) for _, each in sorted(contents.items())]
        is_uniform = all(each == told[0] for each in told)
        batch = [sorted(contents) if chosen or not is_uniform else None, told[:1] if is_uniform else told]
        expected = self._batches.get(kind, self._batches.get("", b""))
        text, bits = _measured(batch, expected)
        self._batches[kind] = self._batches[""] = text
        if text != expected or bits is None:
            self._run.record(Relay(round=round, passed=bits and bits + POSITION_BITS))

    def own_model(self, round: int) -> None:
        """Record that the app makes this round's model its own way, so that it may hold all it heard."""
        if self._run.layout:
            self._run.record(Relay(round=round, passed=None))


@dataclass(frozen=True)
class Tap:
    """Counts Flower's messages. `name_of` gives a node's client."""

    relays: Callable[[], Relays]
    round: Callable[[], int]
    name_of: Callable[[int], str]

    def outgoing(self, messages: Sequence[Message], chosen: bool = True) -> None:
        """Count what the messages tell each client, apart from the model's arrays: no others can leave."""
        for kind in dict.fromkeys(message.metadata.message_type for message in messages):
            contents: dict[str, Any] = {}
            for at, message in enumerate(each for each in messages if each.metadata.message_type == kind):
                name = self.name_of(message.metadata.dst_node_id)
                records = {**message.content.config_records, **message.content.metric_records}
                contents[f"{name} {at}" if name in contents else name] = records
            self.relays().passing(self.round(), kind, contents, chosen)

    def incoming(self, client: str, reply: Message) -> None:
        """Count what the app gets of the client's reply."""
        content = {**reply.content} if reply.has_content() else [reply.error.code, reply.error.reason]
        self.relays().hear(client, reply.metadata.message_type, content)

    def answers(self, replies: Iterable[Message]) -> list[Message]:
        """Count and record replies that the engine has no part in."""
        replies = list(replies)
        for reply in replies:
            self.incoming(self.name_of(reply.metadata.src_node_id), reply)
        self.relays().record(self.round())
        return replies


def _measured(content: Any, known: bytes) -> tuple[bytes, int | None]:
    """The content as text, and its length in bits to one who has `known`. None if it has no text."""
    tensors = State()
    try:
        text = json.dumps(pack(content, tensors), separators=(",", ":")).encode()
    except UNSTORABLE:
        return b"", None
    deflate = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=known or b" ")
    return text, 8 * (len(deflate.compress(text) + deflate.flush()) + size_in_bytes(tensors))


def _without_round(content: Any, round: int) -> Any:
    """The round's number is no news, and would make every batch differ."""
    if not isinstance(content, Mapping):
        return content
    return {
        key: None
        if _names_round(key) and type(value) is int and value == round
        else _without_round(value, round)
        for key, value in content.items()
    }


def _names_round(key: object) -> bool:
    return isinstance(key, str) and "round" in key.lower() and "rounds" not in key.lower()
