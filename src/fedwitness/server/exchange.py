"""Sending copies over a Flower grid a few at a time, and matching replies to what was sent."""

import time
from collections.abc import Iterable, Iterator

from flwr.app import Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedwitness.records import from_record
from fedwitness.server.rounds import Round
from fedwitness.server.screening import BadReply
from fedwitness.tensors import State

IN_FLIGHT_BYTES = 1 << 30
MIN_WINDOW = 4
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.2


def window_for(model_bytes: int) -> int:
    """How many copies may be out at once. The server holds each until its reply arrives."""
    return max(MIN_WINDOW, IN_FLIGHT_BYTES // max(model_bytes, 1))


def exchange(
    grid: Grid, messages: Iterable[Message], timeout: float | None, window: int
) -> Iterator[Message]:
    """Replies as they come. A message is drawn only when there is room, and has `timeout` from then."""
    unsent = iter(messages)
    sent_at: dict[str, float] = {}
    pause = FIRST_PAUSE
    # A simulated grid can wake us the moment that a reply is there.
    wait = getattr(grid, "wait_for_reply", lambda _, seconds: time.sleep(seconds))
    while True:
        message = next(unsent, None) if len(sent_at) < window else None
        if message is not None:
            # A rejected push gives an empty id in deployment, and none in simulation.
            sent_at |= {each: time.monotonic() for each in grid.push_messages([message]) if each}
        elif not sent_at:
            return
        replies = list(grid.pull_messages(list(sent_at))) if sent_at else []
        polled = time.monotonic()
        if message is None and not replies:
            wait(list(sent_at), pause)
            pause = min(1.2 * pause, LONGEST_PAUSE)
        else:
            pause = FIRST_PAUSE
        while replies:
            if sent_at.pop(replies[0].metadata.reply_to_message_id, None) is not None:
                yield replies[0]
            del replies[0]
        if timeout is not None:
            sent_at = {each: at for each, at in sent_at.items() if polled - at < timeout}


class SendRecord:
    """Who was sent which message. A reply's own word on who wrote it counts for nothing."""

    def __init__(self, round: Round) -> None:
        self._round = round
        self._sent: dict[str, Metadata] = {}

    def note(self, client: str, message: Message) -> Message:
        self._sent[client] = message.metadata  # the grid writes the id into it when the message is pushed
        return message

    def attribute(self, replies: Iterable[Message]) -> Iterator[tuple[str, Message]]:
        """Each client's first reply. Failures are dropped and recorded; strays are ignored."""
        for reply in replies:
            answered = reply.metadata.reply_to_message_id
            client = next((name for name, sent in self._sent.items() if sent.message_id == answered), None)
            if client is None or not answered:
                continue
            node = self._sent.pop(client).dst_node_id
            if reply.has_error():
                self._round.drop(client, f"error {reply.error.code}: {reply.error.reason}")
            elif reply.metadata.src_node_id != node:
                self._round.drop(client, "the reply claims to come from another node")
            else:
                yield client, reply


def tensors_in(content: RecordDict) -> State:
    if len(content.array_records) != 1:
        raise BadReply(f"the reply holds {len(content.array_records)} array records, not one")
    try:
        return from_record(next(iter(content.array_records.values())))
    except ValueError as error:
        raise BadReply(str(error)) from error


def metrics_in(content: RecordDict) -> MetricRecord:
    if len(content.metric_records) != 1:
        raise BadReply(f"the reply holds {len(content.metric_records)} metric records, not one")
    return next(iter(content.metric_records.values()))
