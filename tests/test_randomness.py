import math
import multiprocessing
import random

import numpy as np
import pytest
import torch
from scipy import stats

from fedwitness import randomness
from fedwitness.randomness import (
    SecretRandom,
    _seeded,
    gaussian_noise,
    rounded_noise,
    secret_bytes,
    uniform_noise,
)

# These test the real source, so each statistical check fails by chance less than once in 1e8 runs.
pytestmark = pytest.mark.unseeded


def test_gaussian_values_follow_the_normal_law_into_the_tails():
    values = gaussian_noise([2_000_001], 3.0).double().numpy() / 3
    assert stats.kstest(values[::10], "norm").pvalue > 1e-9
    assert values.std() == pytest.approx(1, abs=0.004)
    assert stats.binomtest(int((abs(values) > 4).sum()), len(values), 2 * stats.norm.sf(4)).pvalue > 1e-9


def test_rounded_noise_gives_each_whole_number_its_share_of_the_normal_law():
    values = rounded_noise([200_000], 1.5)
    assert values.dtype == torch.int64
    shares = np.diff(stats.norm.cdf([-np.inf, *np.arange(-3.5, 4), np.inf], scale=1.5))
    assert stats.chisquare((values.clamp(-4, 4) + 4).bincount(), shares * len(values)).pvalue > 1e-9


def test_no_stretch_of_noise_echoes_another():
    values = gaussian_noise([1 << 18], 1.0).double()
    for series in (values, (values**2 - 1) / math.sqrt(2)):
        correlations = torch.fft.irfft(torch.fft.rfft(series).abs() ** 2)[1:] / len(series)
        assert correlations.abs().max() < 0.03


def test_the_rarest_bits_give_a_finite_value_past_nine_sigma(monkeypatch):
    monkeypatch.setattr(randomness, "_random_integers", lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    assert 9 < gaussian_noise([1], 1.0).item() < 10


def test_uniform_values_fill_the_half_open_interval():
    values = uniform_noise([200_001])
    assert values.min() >= 0
    assert values.max() < 1
    assert stats.kstest(values.numpy(), "uniform").pvalue > 1e-9


@pytest.mark.parametrize("draw", [uniform_noise, lambda shape: gaussian_noise(shape, 1.0)])
def test_seeds_neither_fix_the_noise_nor_are_consumed_by_it(draw):
    def seeded_draw():
        random.seed(0)
        np.random.seed(0)
        state = torch.manual_seed(0).get_state()
        values = draw([64])
        assert torch.equal(state, torch.get_rng_state())
        return values

    assert (seeded_draw() != seeded_draw()).sum() > 60


def draws():
    return secret_bytes(32), gaussian_noise([4], 1.0).tolist(), SecretRandom().sample(range(10**9), 4)


def test_a_seed_fixes_every_draw_until_its_block_ends():
    with _seeded("one"):
        first, second = draws(), draws()
    with _seeded("one"):
        assert draws() == first != second
        with _seeded("other"):
            assert draws() not in (first, second)
        assert draws() == second
    with _seeded("one"):
        pass
    assert draws() not in (first, second)


def test_a_forked_process_repeats_nothing():
    secret_bytes(32)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        drawn = pool.map(secret_bytes, [32] * 4, chunksize=1)
    assert len({*drawn, secret_bytes(32)}) == 5


def test_secret_coins_and_whole_numbers_are_uniform():
    coins = SecretRandom()
    assert stats.kstest([coins.random() for _ in range(20_000)], "uniform").pvalue > 1e-9
    assert stats.chisquare(np.bincount([coins.randrange(300) for _ in range(20_000)])).pvalue > 1e-9


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0), (3, 5, 7)])
def test_any_shape_comes_back_as_float32(shape):
    for values in (gaussian_noise(shape, 1.0), uniform_noise(shape)):
        assert (values.shape, values.dtype) == (shape, torch.float32)


@pytest.mark.parametrize("sigma", [-1.0, math.nan, math.inf])
def test_an_unusable_sigma_is_refused(sigma):
    with pytest.raises(ValueError, match="sigma"):
        gaussian_noise([1], sigma)
