"""What the simulated grids share: their nodes, and how a node answers a message."""

import secrets
from uuid import uuid4

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedwitness.flower._internals import ErrorCode, Run, set_message_id
from fedwitness.flower.base_grid import GridBase
from fedwitness.secure.mod import SecureMod


def client_name(index: int) -> str:
    """Name the simulated client of that number."""
    return f"client-{index}"


class SimulatedGrid(GridBase):
    """The base of grids with simulated nodes.

    `partitions` maps node ids to partition ids, and `names` to the names that verdicts use. As in Flower's
    simulation, `push_messages` leaves out the id of a message to an unknown node.
    """

    workers = 1  # how many nodes can run at once

    def __init__(self, count: int, run: Run) -> None:
        self._run = run
        # Random ids, as on a real grid, so that no server comes to rely on their order.
        self.partitions = {2 + secrets.randbits(62): partition for partition in range(count)}
        self.names = {node: client_name(partition) for node, partition in self.partitions.items()}
        self._contexts = {
            node: Context(
                run.run_id, node, {"partition-id": partition, "num-partitions": count}, RecordDict(), {}
            )
            for node, partition in self.partitions.items()
        }

    def set_run_config(self, run_config: UserConfig) -> None:
        for context in self._contexts.values():
            context.run_config.update(run_config)

    def get_node_ids(self) -> list[int]:
        return list(self.partitions)


def call_app(app: ClientApp, message: Message, context: Context) -> Message:
    """Call a ClientApp, and check that it returns a message. Any node can take part in secure sums."""

    def checked(message: Message, context: Context) -> Message:
        reply = app(message, context)
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
        return reply

    return SecureMod(min_sites=2, insist=False)(message, context, checked)  # the run's settings decide


def reply_for_exception(message: Message, error: BaseException) -> Message:
    """Give the reply for a ClientApp that raised."""
    reason = f"{type(error).__name__}: {error}"
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def reply_past_deadline(message: Message, seconds: float) -> Message:
    """Give the reply for a ClientApp that took too long."""
    reason = f"no reply within simulation.round_timeout, {seconds:g} s"
    return Message(Error(ErrorCode.MESSAGE_UNAVAILABLE, reason), reply_to=message)


def assign_id(message: Message) -> str:
    """Give the message a random id, and return that."""
    return set_message_id(message, str(uuid4()))
