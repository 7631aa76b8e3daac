"""The updates that a defence cannot tell from honest ones. Each update is one flat vector."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MARGIN = 0.999  # a reply is rounded as it is added to the copy, which must not carry it past a limit
KRUM_SHRINK, KRUM_TRIES = 0.9, 40  # the last try is under 2% of the first
TINY = 1e-30  # keeps a division by a length of zero finite in float32


@dataclass(frozen=True)
class Room:
    """The updates within `radius` of `centre`, no longer than `bound`, and with each offset in `box`.

    The set is convex and holds its centre, so an offset can always be shrunk into it.
    """

    centre: Tensor
    radius: float
    bound: float
    box: tuple[Tensor, Tensor] | None = None

    @classmethod
    def under_clip(cls, clip: float, like: Tensor) -> Self:
        return cls(torch.zeros_like(like), clip, clip)

    @classmethod
    def among(cls, honest: Tensor, clip: float | None, by_coordinate: bool) -> Self:
        """Give the room that the honest updates leave.

        No further from the honest mean than the median honest update, and no longer than the longest.
        """
        centre = honest.mean(0)
        offsets = honest - centre
        bound = min(float(honest.norm(dim=1).max()), clip or math.inf)
        box = (offsets.amin(0), offsets.amax(0)) if by_coordinate else None
        return cls(centre, float(offsets.norm(dim=1).median()), bound, box)

    def fitted(self, offset: Tensor) -> Tensor:
        """The offset from the centre, cut to the box and then shrunk until the update is in the room."""
        if self.box:
            offset = offset.clamp(*self.box)
        length = offset.norm().clamp(min=TINY)
        along = self.centre @ offset / length
        to_bound = (along**2 + self.bound**2 - self.centre @ self.centre).clamp(min=0).sqrt() - along
        return offset * (MARGIN * (to_bound.clamp(0, self.radius) / length).clamp(max=1))


def clipped(updates: Tensor, clip: float | None) -> Tensor:
    """Clip each row as the server would before its rule."""
    return updates * ((clip or math.inf) / updates.norm(dim=1, keepdim=True)).clamp(max=1)


def chosen_by_krum(honest: Tensor, offset: Tensor, attackers: int, malicious: int) -> Tensor:
    """The offset from the honest mean, shrunk until Krum ranks it first, or left whole if it never does.

    `attackers` send it, and Krum allows for `malicious` clients.
    """
    others = honest - honest.mean(0)
    neighbours = max(1, len(honest) + attackers - malicious - 2)
    for attempt in range(KRUM_TRIES):
        shrunk = offset * KRUM_SHRINK**attempt
        points = torch.cat([shrunk.expand(attackers, -1), others])
        scores = torch.cdist(points, points).square().sort().values[:, 1 : neighbours + 1].sum(1)
        if scores[0] < MARGIN * scores[attackers:].min():
            return shrunk
    return offset
