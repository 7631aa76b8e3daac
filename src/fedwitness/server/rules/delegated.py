"""The step that a wrapped Flower strategy has chosen."""

from fedwitness.models.running import widened
from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.buffers import BufferVotes
from fedwitness.tensors import State


class Delegated:
    """Set `result` to the strategy's new model before the round finishes.

    With `guard_buffers`, running statistics take their median whatever the strategy made of them: clipping
    is no use if one reply can set those, and the strategy may be a robust one.
    """

    def __init__(self, name: str, reference: State, trainable: list[str], guard_buffers: bool) -> None:
        self.name, self._reference, self._trainable = name, reference, trainable
        self._held_buffers = BufferVotes() if guard_buffers else None
        self._buffers: list[str] = []
        self.result: State | None = None

    def add(self, update: Update) -> None:
        self._buffers = list(update.buffers)
        if self._held_buffers:
            self._held_buffers.add(update.buffers)

    def finish(self) -> Step | None:
        result, reference = self.result, self._reference
        if result is None:
            return None
        parameters = {name: widened(result[name]) - reference[name] for name in self._trainable}
        if self._held_buffers and self._buffers:
            return Step(parameters, self._held_buffers.median())
        changes = {name: result[name].double() - reference[name].double() for name in self._buffers}
        return Step(parameters, {name: change.nan_to_num(0, 0, 0) for name, change in changes.items()})
