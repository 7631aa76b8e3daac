"""FedAvg, one update at a time, so that memory does not grow with the number of clients."""

from collections.abc import Mapping

from torch import Tensor

from fedwitness.server.rules.base import Step, Update
from fedwitness.server.rules.buffers import BufferVotes, Combine
from fedwitness.tensors import State, norm, size_in_bytes

# A round this small is kept, so that clients are charged only for how they differ from the others. Small
# models need that most: their scores are the lowest.
KEPT_BYTES = 32 << 20


class RunningMean:
    """A weighted mean of states that are added one at a time."""

    def __init__(self) -> None:
        self.mean: State = {}
        self.weight = 0.0

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> float:
        """Add a state, and give its norm: it may lie on the disk, and is then read only once."""
        self.weight += weight
        return norm(self._blend(name, tensors[name], weight) for name in tensors)

    def _blend(self, name: str, tensor: Tensor, weight: float) -> Tensor:
        if name in self.mean:
            self.mean[name].lerp_(tensor, weight / self.weight)
        else:
            self.mean[name] = tensor.clone()
        return tensor


class Mean:
    """Takes the weighted mean of the updates."""

    def __init__(self, buffers: Combine = "mean") -> None:
        self.name = "fedavg"
        self._parameters, self.buffers = RunningMean(), BufferVotes(buffers)
        self._weights: dict[str, float] = {}
        self._norms: dict[str, float] = {}
        self._kept: dict[str, Mapping[str, Tensor]] = {}

    def add(self, update: Update) -> None:
        self.buffers.add(update)
        self._weights[update.client] = update.weight
        self._norms[update.client] = self._parameters.add(update.parameters, update.weight)
        self._kept[update.client] = update.parameters
        if len(self._weights) * size_in_bytes(self._parameters.mean) > KEPT_BYTES:
            self._kept.clear()

    def finish(self) -> Step | None:
        if not self._weights:
            return None
        shares = {client: weight / self._parameters.weight for client, weight in self._weights.items()}
        buffers = self.buffers
        return Step(self._parameters.mean, buffers.result(), shares, {}, self._influence, buffers.influences)

    def term(self, client: str) -> float:
        """The norm of the client's term in the mean."""
        return self._weights[client] / self._parameters.weight * self._norms[client]

    def _influence(self, client: str) -> float:
        """The distance to the mean without the client's term, or to the others' mean if that is nearer."""
        rest = self._parameters.weight - self._weights[client]
        if client not in self._kept or not rest:
            return self.term(client)
        distance = norm(self._kept[client][name] - mean for name, mean in self._parameters.mean.items())
        return min(self.term(client), self._weights[client] / rest * distance)
