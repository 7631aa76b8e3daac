"""The part of Flower's Grid interface that is the same in a simulation and in a deployment."""

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedwitness.flower._internals import Run


class GridBase(Grid):
    """A grid that holds its run and creates messages."""

    _run: Run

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
