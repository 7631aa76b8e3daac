"""Masks that a stream cipher expands from whole seeds. Flower's own keep only 32 bits of a seed."""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

Blocks = dict[str, np.ndarray]  # flat arrays of whole numbers, whose sums wrap around

CHUNK_BYTES = 1 << 17  # so that a part stays in the cache while every mask is added to it
AES_BLOCK_BYTES = 16


def add_masks(blocks: Blocks, added: Sequence[bytes], subtracted: Sequence[bytes]) -> None:
    """Add and subtract the masks of these seeds, in place. A block's mask follows from its name and size."""
    zeros, buffer = memoryview(bytes(CHUNK_BYTES)), bytearray(CHUNK_BYTES + AES_BLOCK_BYTES)
    for name, words in blocks.items():
        label = f"fedwitness mask {words.itemsize} {words.size} {name}".encode()
        streams: list[tuple[CipherContext, np.ufunc]] = [(_stream(seed, label), np.add) for seed in added]
        streams += [(_stream(seed, label), np.subtract) for seed in subtracted]
        mask = np.frombuffer(buffer, words.dtype.newbyteorder("<"), CHUNK_BYTES // words.itemsize)
        for start in range(0, len(words), len(mask)):
            part = words[start : start + len(mask)]
            for stream, operation in streams:
                stream.update_into(zeros[: part.nbytes], buffer)
                operation(part, mask[: len(part)], out=part)


def _stream(seed: bytes, label: bytes) -> CipherContext:
    key = HKDF(hashes.SHA256(), length=32, salt=None, info=label).derive(seed)
    return Cipher(algorithms.AES(key), modes.CTR(bytes(AES_BLOCK_BYTES))).encryptor()
