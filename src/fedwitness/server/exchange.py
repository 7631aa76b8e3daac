"""Sending copies over a Flower grid a few at a time."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator

from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedwitness.server.screening import BadReply

IN_FLIGHT_BYTES = 1 << 30  # small beside a server's memory, and every copy of a small model
MIN_WINDOW = 4  # so that a few clients train at once, however large the model
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.2  # seconds: a simulated reply comes at once, a real one much later
NO_REPLY = "no reply arrived"


def window_for(model_bytes: int) -> int:
    """How many copies may be out at once. The server holds each until its reply arrives."""
    return max(MIN_WINDOW, IN_FLIGHT_BYTES // max(model_bytes, 1))


def exchange(
    grid: Grid,
    messages: Iterable[Message],
    timeout: float | None,
    window: int,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[Message]:
    """Push messages, at most `window` at a time, and yield replies. Each has `timeout` from its push."""
    unsent = iter(messages)
    sent_at: dict[str, float] = {}
    pause = FIRST_PAUSE
    # A simulated grid can wake us the moment that a reply is there.
    wait = getattr(grid, "wait_for_reply", lambda _, seconds: sleep(seconds))
    while True:
        message = next(unsent, None) if len(sent_at) < window else None
        if pushed := message is not None:
            # A rejected push gives an empty id in deployment, and none in simulation.
            sent_at |= {each: time.monotonic() for each in grid.push_messages([message]) if each}
            del message
            _free_messages()
        elif not sent_at:
            return
        replies = list(grid.pull_messages(list(sent_at))) if sent_at else []
        polled = time.monotonic()
        if not pushed and not replies:
            wait(list(sent_at), pause)
            pause = min(1.2 * pause, LONGEST_PAUSE)
        else:
            pause = FIRST_PAUSE
        while replies:
            if sent_at.pop(replies[0].metadata.reply_to_message_id, None) is not None:
                yield replies[0]
            del replies[0]
            _free_messages()
        if timeout is not None:
            sent_at = {each: at for each, at in sent_at.items() if polled - at < timeout}


def _free_messages() -> None:
    """Free those that are done with, each as large as the model.

    Flower's views of a message, such as `array_records`, are cycles that hold all of it. They are young, so
    the slow search of the oldest generation is not needed.
    """
    gc.collect(1)


def failure_in(reply: Message, sent: Metadata) -> str | None:
    """Say why a reply to the message that was `sent` does not count, if it is a failure or another node's."""
    if reply.has_error():
        return f"error {reply.error.code}: {reply.error.reason}"
    return (
        None
        if reply.metadata.src_node_id == sent.dst_node_id
        else "the reply claims to come from another node"
    )


def arrays_in(content: RecordDict) -> ArrayRecord:
    """Give a reply's only array record, or raise BadReply."""
    if len(content.array_records) != 1:
        raise BadReply(f"the reply holds {len(content.array_records)} array records, not one")
    return next(iter(content.array_records.values()))


def metrics_in(content: RecordDict) -> MetricRecord:
    """Give a reply's only metric record, or raise BadReply."""
    if len(content.metric_records) != 1:
        raise BadReply(f"the reply holds {len(content.metric_records)} metric records, not one")
    return next(iter(content.metric_records.values()))
