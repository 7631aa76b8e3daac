"""A Grid in the SuperLink's own process.

Unlike Flower's remote one, it never waits on a half-uploaded reply, survives a malformed one, and sends a
message again to a node that lost it.
"""

import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message, RecordDict

from fedwitness.deployment.coordinator.link import Link
from fedwitness.deployment.coordinator.unpacking import reassemble
from fedwitness.errors import InputError
from fedwitness.flower._internals import (
    SUPERLINK_NODE_ID,
    ErrorCode,
    NodeInfo,
    NoObjectInStoreError,
    ObjectTree,
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    make_message,
    no_object_id_recompute,
    set_identity,
    set_message_id,
)
from fedwitness.flower.base_grid import GridBase
from fedwitness.settings.deployment import DeploymentSettings

MAX_DELIVERIES = 5
MEGABYTE = 10**6
PULLED_BYTES = 256 << 20
FAILURES = {
    ErrorCode.NODE_UNAVAILABLE: "the site went offline",
    ErrorCode.MESSAGE_UNAVAILABLE: "no reply arrived in time",
}


def reply_limit(settings: DeploymentSettings, model_bytes: int) -> int:
    """Give the most bytes that a reply may have."""
    given = settings.max_reply_mb
    if given is not None and given * MEGABYTE <= model_bytes:
        raise InputError(
            f"deployment.max_reply_mb is {given:g}, and the model alone takes {model_bytes / MEGABYTE:.3g}."
        )
    return 2 * model_bytes + 2 * MEGABYTE if given is None else int(given * MEGABYTE)


@dataclass
class Parcel:
    """A message that was pushed, and how far its reply has come."""

    envelope: Message  # without its content
    pin: str  # a parent object, which keeps the content in the store when the node confirms it
    deliveries: int = 1
    reply: str | None = None
    objects: list[str] = field(default_factory=list)  # of the reply
    failure: Error | None = None


class LinkGrid(GridBase):
    """A grid on the link's state. Making one starts a run, and makes this process its ServerApp."""

    def __init__(self, link: Link, reply_limit: int) -> None:
        self._link, self._store, self.reply_limit = link, link.transfers, reply_limit
        self._run = link.start_run()
        self._parcels: dict[str, Parcel] = {}
        self._lock = threading.Lock()
        set_identity(self._run.run_id, SUPERLINK_NODE_ID, self._run.primary_task_id or 0)

    def get_node_ids(self) -> list[int]:
        self._link.follow_roster()
        return list(self._link.get_nodes(self._run.run_id))

    def get_nodes(self) -> list[NodeInfo]:
        return list(self._link.get_node_info(node_ids=self.get_node_ids()))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Give the replies that have ended. Large ones come a few at a time, to bound the memory."""
        self._link.follow_roster()
        wanted = set(message_ids)
        with self._lock:
            ended = [each for each in wanted & self._parcels.keys() if self._has_ended(self._parcels[each])]
            parcels = [self._parcels.pop(each) for each in ended[: 1 + PULLED_BYTES // self.reply_limit]]
        return [self._open(parcel) for parcel in parcels]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        awaited, replies, started = set(self.push_messages(messages)), list[Message](), time.monotonic()
        while len(replies) < len(awaited) and (timeout is None or time.monotonic() - started < timeout):
            time.sleep(0.05)
            replies += self.pull_messages(awaited)
        return replies

    def node_is_idle(self, node: int) -> None:
        """Send again whatever the node did not answer: a SuperNode asks for work only when it has none."""
        with self._lock:
            for parcel in self._unanswered(node):
                self._discard_reply(parcel)
                if parcel.deliveries == MAX_DELIVERIES:
                    parcel.failure = Error(
                        ErrorCode.UNKNOWN, f"the site lost its copy {MAX_DELIVERIES} times"
                    )
                else:
                    parcel.deliveries += 1
                    parcel.envelope.metadata.delivered_at = ""
                    self._link.store_message_ins(parcel.envelope)

    def refuse_reply(self, node: int, reason: str) -> None:
        """Fail whatever the node was sent and has not answered."""
        with self._lock:
            for parcel in self._unanswered(node):
                self._discard_reply(parcel)
                parcel.failure = Error(ErrorCode.UNKNOWN, reason)

    def _push(self, message: Message) -> str:
        with no_object_id_recompute():
            name = set_message_id(message, message.object_id)
            pin = ObjectTree(object_id=secrets.token_hex(32), children=[ObjectTree(object_id=name)])
            missing = set(self._store.preregister(self._run.run_id, get_object_tree(message)))
            self._store.preregister(self._run.run_id, pin)
            for object_id, each in get_all_nested_objects(message).items():
                if object_id in missing:
                    self._store.put(object_id, each.deflate())
        envelope = make_message(message.metadata, RecordDict())
        with self._lock:
            for each_name, parcel in list(self._parcels.items()):
                if _has_expired(parcel, grace=parcel.envelope.metadata.ttl):  # nobody will ask for it now
                    self._discard(self._parcels.pop(each_name))
            self._parcels[name] = Parcel(envelope, pin.object_id)
            self._link.store_message_ins(envelope)  # if that refuses it, the next pull gives an error
        return name

    def _unanswered(self, node: int) -> list[Parcel]:
        delivered = [p for p in self._parcels.values() if p.envelope.metadata.delivered_at]
        return [p for p in delivered if p.envelope.metadata.dst_node_id == node and not self._has_ended(p)]

    def _has_ended(self, parcel: Parcel) -> bool:
        """In a whole reply, or a failure."""
        if parcel.failure is None and parcel.reply is None:
            for reply in self._link.get_message_res({parcel.envelope.metadata.message_id}, self._run.run_id):
                self._note(parcel, reply)
        if parcel.failure or (parcel.reply and all(map(self._store.holds, parcel.objects))):
            return True
        if parcel.reply and parcel.envelope.metadata.dst_node_id not in self._link.get_nodes(
            self._run.run_id
        ):
            parcel.failure = Error(ErrorCode.NODE_UNAVAILABLE, FAILURES[ErrorCode.NODE_UNAVAILABLE])
        return parcel.failure is not None

    def _note(self, parcel: Parcel, reply: Message) -> None:
        parcel.reply = reply.metadata.message_id
        if reply.metadata.src_node_id == SUPERLINK_NODE_ID:
            parcel.failure = Error(reply.error.code, FAILURES.get(reply.error.code, reply.error.reason))
            return
        try:
            tree = self._store.get_object_tree(parcel.reply)
            parcel.objects = list({each.object_id for each in iterate_object_tree(tree)})
        except NoObjectInStoreError:
            parcel.failure = Error(ErrorCode.UNKNOWN, "the reply names objects that do not exist")

    def _open(self, parcel: Parcel) -> Message:
        sent = parcel.envelope.metadata
        try:
            if parcel.failure:
                return Message(parcel.failure, reply_to=parcel.envelope)
            root = parcel.reply or ""
            reply = reassemble(
                root, parcel.objects, lambda each: self._store.get(each) or b"", self.reply_limit
            )
        except ValueError as error:
            return Message(Error(ErrorCode.UNKNOWN, str(error)), reply_to=parcel.envelope)
        finally:
            self._discard(parcel)
        if reply.metadata.reply_to_message_id != sent.message_id:
            return Message(
                Error(ErrorCode.UNKNOWN, "the reply is to another message"), reply_to=parcel.envelope
            )
        return reply

    def _discard_reply(self, parcel: Parcel) -> None:
        self._link.delete_messages({parcel.envelope.metadata.message_id})
        if parcel.reply:
            self._store.delete(parcel.reply)
        parcel.reply, parcel.objects = None, []

    def _discard(self, parcel: Parcel) -> None:
        self._discard_reply(parcel)
        self._store.delete(parcel.pin)


def _has_expired(parcel: Parcel, grace: float) -> bool:
    sent = parcel.envelope.metadata
    return time.time() > sent.created_at + sent.ttl + grace
