"""Which teacher holds which images."""

import torch
from torch import Tensor

from fedwitness.randomness import SecretRandom


def deal(images: int, shard_size: int) -> Tensor:
    """Disjoint rows of image numbers, shaped (teachers, shard_size). What fills no shard is left out.

    The shuffle sees neither pixels nor labels, so one changed image changes one shard. Shards balanced by
    class would not do: there, one changed label moves every later image of two classes.
    """
    order = list(range(images))
    SecretRandom().shuffle(order)
    return torch.tensor(order[: images - images % shard_size]).view(-1, shard_size)
