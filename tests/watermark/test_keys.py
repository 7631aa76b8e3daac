import hashlib
import hmac

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.watermark.keys import GAUSSIAN_LEVELS, CopyId, Keys

KEYS = Keys(bytes(range(32)))


def test_a_code_follows_the_documented_construction():
    key = hmac.digest(KEYS.secret, b'["fedwitness keys 1","code","a",3,"train","fc"]', "sha256")
    octets = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(101))
    assert (
        KEYS.code(CopyId("a", 3, "train"), "fc").gaussian(101).tolist()
        == GAUSSIAN_LEVELS[list(octets)].tolist()
    )


def test_the_levels_never_change():
    assert hashlib.sha256(GAUSSIAN_LEVELS.astype("<f4").tobytes()).hexdigest()[:16] == "af44be5ee59ed858"


@given(st.floats(1e-3, 40))
def test_the_levels_have_tails_no_heavier_than_a_normal(rate):
    """E exp(rate * S) <= exp(rate^2 / 2) is what makes P(z > t) <= exp(-t^2 / 2) for every v."""
    levels = GAUSSIAN_LEVELS.astype(np.float64)
    assert np.array_equal(levels, -levels[::-1])
    assert np.log(np.exp(rate * levels).mean()) <= rate**2 / 2


@given(start=st.integers(0, 500), count=st.integers(1, 200))
def test_any_stretch_of_a_stream_reads_alone(start, count):
    stream = KEYS.stream("any")
    assert torch.equal(stream.gaussian(count, start=start), stream.gaussian(700)[start : start + count])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [0, 1, 70_001])
def test_a_long_stream_gives_the_same_levels_in_any_type(dtype, count):
    stream, like = KEYS.stream("any"), torch.empty(0, dtype=dtype)
    levels = torch.from_numpy(GAUSSIAN_LEVELS[stream.octets(count, 5)])
    torch.testing.assert_close(stream.gaussian(count, start=5, like=like), levels.to(dtype), rtol=0, atol=0)


def test_codes_of_different_copies_are_unrelated():
    copies = [
        CopyId("a", 11, "train"),
        CopyId("a1", 1, "train"),
        CopyId("a", 11, "release"),
        CopyId("b", 11, "train"),
    ]
    codes = torch.stack([KEYS.code(copy, layer).gaussian(20_000) for copy in copies for layer in ("x", "y")])
    assert (torch.corrcoef(codes) - torch.eye(len(codes))).abs().max() < 0.04


def test_no_secret_shows_in_a_repr():
    assert repr(KEYS) == "Keys()" and repr(KEYS.stream("any")) == "Stream()"
