"""FedAvg, one update at a time, so that memory does not grow with the number of clients."""

from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.buffers import BufferVotes
from fedwitness.tensors import State


class RunningMean:
    def __init__(self) -> None:
        self.mean: State = {}
        self.weight = 0.0

    def add(self, tensors: State, weight: float) -> None:
        self.weight += weight
        for name, tensor in tensors.items():
            if name in self.mean:
                self.mean[name].lerp_(tensor, weight / self.weight)
            else:
                self.mean[name] = tensor.clone()


class Mean:
    """With `guard_buffers` the buffers are clipped too: clipping is no use if one reply can set those."""

    name = "fedavg"

    def __init__(self, guard_buffers: bool = False) -> None:
        self._guard_buffers = guard_buffers
        self._held_buffers = BufferVotes()
        self._parameters, self._buffers = RunningMean(), RunningMean()
        self._weights: dict[str, float] = {}

    def add(self, update: Update) -> None:
        self._parameters.add(update.parameters, update.weight)
        if self._guard_buffers:
            self._held_buffers.add(update.buffers)
        else:
            self._buffers.add(update.buffers, update.weight)
        self._weights[update.client] = update.weight

    def finish(self) -> Step | None:
        if not self._weights:
            return None
        shares = {client: weight / self._parameters.weight for client, weight in self._weights.items()}
        buffers = self._held_buffers.clipped_mean() if self._guard_buffers else self._buffers.mean
        return Step(self._parameters.mean, buffers, shares)
