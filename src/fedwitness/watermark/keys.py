"""Every secret value of a run, derived from one server secret.

This construction is part of the stored format: HMAC-SHA-256 turns a label into an AES-256 key, whose
counter-mode stream gives one byte a value. Changing any of it would orphan the copies already sent.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import math
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

if TYPE_CHECKING:  # checking a ledger needs the keys, and starts faster without torch
    import torch
    from torch import Tensor

SECRET_BYTES = 32


def _gaussian_levels() -> npt.NDArray[np.float32]:
    """The means of 256 equally likely slices of a standard normal, cut to four decimals.

    A mean of a slice varies less than the normal itself, so a weighted sum of these values has tails no
    heavier than exp(-t^2 / 2). Every p-value of the verifier rests on that.
    """
    normal = NormalDist()
    density = [normal.pdf(normal.inv_cdf(edge / 256)) for edge in range(128, 256)] + [0.0]
    upper = [math.floor(256e4 * (density[i] - density[i + 1])) / 1e4 for i in range(128)]
    return np.array([-level for level in reversed(upper)] + upper, dtype=np.float32)


GAUSSIAN_LEVELS = _gaussian_levels()


@cache
def _level_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two levels for each two bytes, as one word. Looking them up at once halves a long code's cost."""
    import torch

    levels = torch.from_numpy(GAUSSIAN_LEVELS[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)])
    return levels.to(device, dtype).view({2: torch.int32, 4: torch.int64}[dtype.itemsize])


@dataclass(frozen=True)
class Stream:
    """An endless sequence of values, any stretch of which can be read alone."""

    key: bytes = field(repr=False)

    def octets(self, count: int, start: int = 0) -> npt.NDArray[np.uint8]:
        """`count` bytes of the stream, from `start` on."""
        block, skip = divmod(start, 16)
        cipher = Cipher(algorithms.AES(self.key), modes.CTR(block.to_bytes(16, "big")))
        octets = np.empty(skip + count + 15, np.uint8)  # the cipher asks for that much room to spare
        cipher.encryptor().update_into(bytes(skip + count), octets.data)
        return octets[skip : skip + count]

    def gaussian(self, *shape: int, start: int = 0, like: Tensor | None = None) -> Tensor:
        """Nearly standard normal values from `start` on: float32 on the CPU, or of the kind of `like`."""
        import torch

        count, odd = math.prod(shape), start % 2
        dtype, device = (torch.float32, torch.device("cpu")) if like is None else (like.dtype, like.device)
        pairs = torch.from_numpy(self.octets((odd + count + 1) // 2 * 2, start - odd).view(np.uint16))
        looked_up = dtype if dtype.itemsize == 2 else torch.float32
        # Only a byte a value crosses the bus to a GPU.
        words = _level_pairs(looked_up, device).index_select(0, pairs.to(device).int())
        return words.view(looked_up)[odd : odd + count].view(shape).to(dtype)

    def uniform(self, *shape: int) -> Tensor:
        """A tensor of values drawn evenly from the 256 grey levels in [0, 1]."""
        import torch

        return torch.from_numpy(self.octets(math.prod(shape)) / np.float32(255)).reshape(shape)

    def below(self, limit: int, count: int) -> list[int]:
        """Whole numbers in [0, limit), uniform to within limit / 2^64."""
        return [int(word) % limit for word in self.octets(8 * count).view("<u8")]


@dataclass(frozen=True)
class CopyId:
    """What a code is fresh for. Asking for the same copy again gives the same code."""

    client: str
    round: int
    stage: str
    origin: str | None = None  # stands for the model that is copied; None in format 1


@dataclass(frozen=True)
class Keys:
    """The marking key, from which all of a run's streams derive."""

    secret: bytes = field(repr=False)

    def commitment(self) -> str:
        """A digest that is safe to publish, and fixes every key and code of the run in advance."""
        return hashlib.sha256(b"fedwitness commitment 1\0" + self.secret).hexdigest()

    def stream(self, *label: str | int) -> Stream:
        """The stream for a label, which is independent of every other label's."""
        message = json.dumps(["fedwitness keys 1", *label], separators=(",", ":")).encode()
        return Stream(hmac.digest(self.secret, message, "sha256"))

    def of_copy(self, copy: CopyId) -> CopyKey:
        """The key of one copy, which tells nothing of any other copy's."""
        return CopyKey(self.stream("copy key", copy.client, copy.round, copy.stage, copy.origin or "").key)

    def code(self, copy: CopyId, layer: str) -> Stream:
        """The copy's code for a layer: one value for each weight, in row-major order."""
        if copy.origin is None:
            return self.stream("code", copy.client, copy.round, copy.stage, layer)
        return self.of_copy(copy).code(copy, layer)


@dataclass(frozen=True)
class CopyKey:
    """The key of one copy, which can be shown to settle a dispute about it."""

    secret: bytes = field(repr=False)

    def commitment(self) -> str:
        """The digest by which the ledger commits to this key."""
        return hashlib.sha256(b"fedwitness copy commitment 1\0" + self.secret).hexdigest()

    def code(self, copy: CopyId, layer: str) -> Stream:
        """The copy's code for a layer. Under another client's name or origin, the key gives another code."""
        return Keys(self.secret).stream("code", copy.client, copy.round, copy.stage, copy.origin or "", layer)
