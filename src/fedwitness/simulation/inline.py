"""A Grid whose nodes run in this process, one message at a time."""

import copy
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import NUM_PARTITIONS_KEY, PARTITION_ID_KEY, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedwitness.simulation.identity import simulated_run


class InlineGrid(Grid):
    """Runs the ClientApp as each message is pushed. `partitions` maps node ids to partition ids."""

    def __init__(self, client_app: ClientApp, count: int, run: Run) -> None:
        self._app, self._run = client_app, run
        self._replies: dict[str, Message] = {}
        # Random ids, as on a real grid, so that no server comes to rely on their order.
        self.partitions = {2 + secrets.randbits(62): partition for partition in range(count)}
        self._contexts = {
            node: Context(
                run.run_id, node, {PARTITION_ID_KEY: partition, NUM_PARTITIONS_KEY: count}, RecordDict(), {}
            )
            for node, partition in self.partitions.items()
        }

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.partitions)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Like Flower's simulation, leaves out the id of a message to a node that does not exist."""
        ids = []
        for message in messages:
            if message.metadata.dst_node_id in self._contexts:
                ids.append(_assign_id(message))
                # Copies keep the two sides apart as a network would. Array bytes are immutable and shared.
                self._replies[ids[-1]] = self._deliver(copy.deepcopy(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(each) for each in message_ids if each in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _deliver(self, message: Message) -> Message:
        try:
            reply = self._app(message, self._contexts[message.metadata.dst_node_id])
            if not isinstance(reply, Message):
                raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
            reply = copy.deepcopy(reply)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        _assign_id(reply)
        return reply


@contextmanager
def inline_grid(client_app: ClientApp, count: int) -> Iterator[InlineGrid]:
    """`count` nodes that run any ClientApp. Inside the block, `Message(...)` works as in a ServerApp."""
    with simulated_run() as run:
        yield InlineGrid(client_app, count, run)


def _assign_id(message: Message) -> str:
    message.metadata.__dict__["_message_id"] = str(uuid4())  # Flower's own grids set it this way
    return message.metadata.message_id
