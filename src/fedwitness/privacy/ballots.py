"""One client's TopAgg votes as they travel: a bit for each weight, and a sign for each weight that it chose.

Weights are in the order of their tensors' sorted names. A bitmap cannot name a weight twice.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedwitness.privacy.topagg import Votes, compress

# The keys of the server's request, and the arrays of the reply.
TOP_K, CLIP = "topagg-top-k", "topagg-clip"
CHOSEN, SIGNS = "topagg-chosen", "topagg-signs"


def fill_in(update: Mapping[str, Tensor], top_k: int, clip: float) -> dict[str, Tensor]:
    """Compress an update to its `top_k` votes, and pack those as bits."""
    flat = torch.cat([update[name].flatten().float() for name in sorted(update)])
    votes = compress(flat, top_k, clip)
    chosen = torch.zeros(len(flat), dtype=torch.bool).index_fill_(0, votes.indices, True)
    signs = votes.positive[votes.indices.argsort()]
    return {
        key: torch.from_numpy(np.packbits(bits.numpy())) for key, bits in ((CHOSEN, chosen), (SIGNS, signs))
    }


def read(ballot: Mapping[str, Tensor], size: int, top_k: int) -> Votes:
    """The votes of one voter on `size` weights. Raises ValueError unless there are exactly `top_k`."""
    if ballot.keys() != {CHOSEN, SIGNS}:
        raise ValueError(f"a ballot holds {CHOSEN} and {SIGNS}, and nothing else")
    indices = _bits(ballot, CHOSEN, size).nonzero()[:, 0]
    if len(indices) != top_k:
        raise ValueError(f"the ballot chooses {len(indices)} weights, not {top_k}")
    return Votes(indices[None], _bits(ballot, SIGNS, top_k)[None])


def _bits(ballot: Mapping[str, Tensor], key: str, count: int) -> Tensor:
    length = math.ceil(count / 8)
    if ballot[key].dtype != torch.uint8 or ballot[key].shape != (length,):
        raise ValueError(f"{key} must be {length} bytes")
    return torch.from_numpy(np.unpackbits(ballot[key].numpy(), count=count)).bool()
