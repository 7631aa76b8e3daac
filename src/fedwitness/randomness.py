"""Random values that nobody can predict or replay: no seed of torch, NumPy or Python reaches them."""

import hashlib
import itertools
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

_CHUNK = 1 << 16  # values drawn at once, few enough that their float64 intermediates stay in the cache

_replayed: Iterator[tuple[str, int]] | None = None  # inside `_seeded`: the seed, and each draw's number


def secret_bytes(count: int) -> bytes:
    """Bytes from the operating system. Marking keys, noise and secret draws all come from here."""
    if _replayed is None:
        return os.urandom(count)
    seed, draw = next(_replayed)
    return hashlib.shake_256(f"{draw} {seed}".encode()).digest(count)


class SecretRandom(random.SystemRandom):
    """Python's shuffles, samples and coins, drawn from `secret_bytes`."""

    def getrandbits(self, k: int, /) -> int:
        return int.from_bytes(secret_bytes(-(-k // 8))) >> (-k % 8)

    def random(self) -> float:
        return self.getrandbits(53) * 2.0**-53


@contextmanager
def _seeded(seed: str) -> Iterator[None]:
    """Make this process's secret values follow from `seed`, for tests and benchmarks only.

    Whoever knows the seed can forge marks and take the noise off, so no setting or environment variable
    leads here. A fork inherits the stream, and a newly started process does not.
    """
    global _replayed
    # Unlike a generator, zip may be advanced by several threads.
    outer, _replayed = _replayed, zip(itertools.repeat(seed), itertools.count())
    try:
        yield
    finally:
        _replayed = outer


def gaussian_noise(shape: Sequence[int], sigma: float) -> Tensor:
    """Independent N(0, sigma^2) values, as float32 on the CPU.

    Each is worked out in float64 and rounded once. The tails end at 9.4 sigma, where less than
    1e-20 of a true Gaussian is left; `torch.randn` in float32 ends near 5.8.
    """
    noise = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    for part in noise.view(-1).split(_CHUNK):
        part.copy_(_gaussians(len(part), sigma))
    return noise


def rounded_noise(shape: Sequence[int], sigma: float) -> Tensor:
    """Independent N(0, sigma^2) values, rounded to int64, on the CPU.

    Added to whole numbers, they give exactly the rounding of a Gaussian release. A sum of floats does
    not: its last bits tell which numbers were added.
    """
    noise = torch.empty(tuple(shape), dtype=torch.int64, device="cpu")
    for part in noise.view(-1).split(_CHUNK):
        part.copy_(_gaussians(len(part), sigma).round())
    return noise


def uniform_noise(shape: Sequence[int]) -> Tensor:
    """Independent values uniform on [0, 1) in steps of 2^-24, as float32 on the CPU."""
    noise = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    for part in noise.view(-1).split(_CHUNK):
        part.copy_(_random_integers((len(part) + 1,), torch.int32)[1:] & (2**24 - 1))
    return noise.mul_(2.0**-24)


def _gaussians(count: int, sigma: float) -> Tensor:
    if not 0 <= sigma < math.inf:
        raise ValueError(f"sigma must be finite and not negative, not {sigma}")
    # Box-Muller: two uniform values give two Gaussian ones.
    words = _random_integers((2, count // 2 + 1), torch.int64).bitwise_and_(2**63 - 1)
    uniform = words.double().add_(0.5).mul_(2.0**-63)
    radius, angle = uniform[0].log().mul_(-2).sqrt_().mul_(sigma), uniform[1].mul_(2 * math.pi)
    torch.cos(angle, out=uniform[0])
    angle.sin_()
    return uniform.mul_(radius).view(-1)[:count]


def _random_integers(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # A fresh key each time, so that a forked or restored process has no stream to repeat.
    stream = Cipher(algorithms.AES(secret_bytes(32)), modes.CTR(bytes(16))).encryptor()
    content = stream.update(bytes(math.prod(shape) * dtype.itemsize))
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)
