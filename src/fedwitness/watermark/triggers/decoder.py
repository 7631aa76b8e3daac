"""The frozen orthogonal decoder that stands in for the head, and the paper's measures of a mark."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedwitness.watermark.keys import Keys


def decoder_rows(keys: Keys, features: int, clients: int, least_rows: int) -> Tensor:
    """The decoder, whose row k is client k's target. Adding clients never changes the earlier rows.

    Only `features` rows can be orthogonal, so further clients get further orthogonal blocks.
    """
    step = min(least_rows, features)
    count = -(-clients // step) * step
    blocks = []
    for block, first in enumerate(range(0, count, features)):
        gaussian = keys.stream("decoder", block).gaussian(min(features, count - first), features)
        basis, triangle = torch.linalg.qr(gaussian.double().T)
        blocks.append((basis * triangle.diagonal().sign()).T)  # the signs make it Gram-Schmidt's one answer
    return torch.cat(blocks).float()


def pooled(head_input: Tensor, features: int) -> Tensor:
    """One value for each unit of the feature layer, also where the head sees a flattened map."""
    return head_input.reshape(len(head_input), features, -1).mean(2)


def decode(features: Tensor, rows: Tensor) -> Tensor:
    """The row that each feature vector points along most."""
    return (features @ rows.to(features).T).argmax(1)


def success_rate(features: Tensor, rows: Tensor, target: int) -> float:
    """WSR: the share of triggers that decode to the client's own row."""
    return int((decode(features, rows) == target).sum()) / len(features)


@dataclass(frozen=True)
class Tracking:
    """The paper's measures, averaged over suspects: own WSR, the best one's lead, and the share tracked."""

    wsr: float
    gap: float
    accuracy: float


def tracking(rates: Tensor, leakers: Sequence[int]) -> Tracking:
    """Measure tracking from `rates[i, k]`, suspect i's WSR for client k. Suspect i is `leakers[i]`'s."""
    own = rates[range(len(rates)), list(leakers)]
    best, second = rates.topk(2, dim=1).values.T
    tracked = (own == best) & (best > second)  # a tie names nobody
    return Tracking(float(own.mean()), float((best - second).mean()), float(tracked.float().mean()))
