"""BatchNorm's running statistics, which no norm bound can protect: their scale is the data's."""

from array import array

import numpy as np
import torch

from fedwitness.tensors import State


class MedianBuffers:
    """Each value's median change, with one vote a client. Of several medians, the one nearest to no change.

    So even half of the clients cannot move a value further than an honest client does.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        # One block. Small tensors kept from every reply would stop malloc from reusing the gaps between them.
        self._values = array("d")
        self._votes = 0

    def add(self, changes: State) -> None:
        self._shapes = self._shapes or {name: change.shape for name, change in changes.items()}
        for name in self._shapes:
            self._values.frombytes(changes[name].double().numpy().tobytes())
        self._votes += 1

    def median(self) -> State:
        ranked = torch.from_numpy(np.sort(np.asarray(self._values).reshape(self._votes, -1), axis=0))
        low, high = ranked[(self._votes - 1) // 2], ranked[self._votes // 2]
        parts = torch.zeros_like(low).clamp(low, high).split([s.numel() for s in self._shapes.values()])
        return {
            name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
