"""The attackers' pooled training data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedwitness.data import Dataset, as_inputs


class Examples:
    """Draws batches from the attackers' data."""

    def __init__(self, shares: Sequence[Dataset], batch_size: int, seed: int, device: torch.device) -> None:
        self.x = torch.cat([share.x_train for share in shares]).to(device)
        self._y = torch.cat([share.y_train for share in shares]).to(device, torch.int64)
        self._batch_size, self._generator = batch_size, torch.Generator(device).manual_seed(seed)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Draw a batch with replacement, so that it is full however few examples there are."""
        rows = torch.randint(
            len(self._y), (self._batch_size,), generator=self._generator, device=self.x.device
        )
        return as_inputs(self.x[rows]), self._y[rows]
