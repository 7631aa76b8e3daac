"""BatchNorm's running statistics, which no norm bound can protect: their scale is the data's."""

from collections.abc import Sequence

import torch

from fedwitness.tensors import State


def median_buffers(changes: Sequence[State]) -> State:
    """Each value's median change, with one vote a client. Of several medians, the one nearest to no change.

    So even half of the clients cannot move a value further than an honest client does.
    """
    medians = {}
    for name in changes[0]:
        ranked = torch.stack([change[name] for change in changes]).sort(0).values
        low, high = ranked[(len(changes) - 1) // 2], ranked[len(changes) // 2]
        medians[name] = torch.zeros_like(low).clamp(low, high)
    return medians
