import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from fedwitness.defences.geometric_median import geometric_median

seeds = st.integers(0, 2**31)


def median_of(rows, weights=None):
    points = [{"a": torch.tensor(row[:1]), "b": torch.tensor(row[1:])} for row in np.float32(rows)]
    median, shares = geometric_median(points, np.ones(len(rows)) if weights is None else weights)
    return torch.cat([median["a"], median["b"]]).double().numpy(), np.array(shares)


@given(seeds, st.integers(1, 9))
def test_no_point_has_a_smaller_sum_of_distances(seed, count):
    random = np.random.default_rng(seed)
    rows, weights = random.normal(3, size=(count, 4)), random.uniform(1, 5, count)

    def objective(point):
        return weights @ np.linalg.norm(rows - point, axis=1) / weights.sum()

    median, shares = median_of(rows, weights)
    best = min(optimize.minimize(objective, rows.mean(0)).fun, *map(objective, rows))
    assert objective(median) <= best + 1e-3
    assert shares.min() > 0
    assert shares.sum() == pytest.approx(1)
    np.testing.assert_allclose(shares @ rows, median, atol=1e-5)


@given(seeds, st.integers(1, 4), st.integers(0, 37))
def test_a_minority_cannot_pull_it_far_however_far_it_goes(seed, hostile, exponent):
    random = np.random.default_rng(seed)
    honest = random.normal(size=(9 - hostile, 6))
    median, _ = median_of([*honest, *[np.full(6, 10.0**exponent)] * hostile])
    share, radius = hostile / 9, np.linalg.norm(honest, axis=1).max()
    assert np.linalg.norm(median) <= radius * (1 - share) / np.sqrt(1 - 2 * share)  # Minsker, 2015


@given(seeds)
def test_it_follows_a_shift_and_ignores_the_order(seed):
    random = np.random.default_rng(seed)
    rows, shift = random.normal(size=(7, 12)), random.normal(size=12)
    np.testing.assert_allclose(median_of(rows[::-1] + shift)[0], median_of(rows)[0] + shift, atol=1e-4)


def test_equal_points_are_their_own_median():
    for value in (0.0, 2.0):
        median, shares = median_of(np.full((4, 3), value))
        assert median.tolist() == [value] * 3
        assert shares.tolist() == [0.25] * 4
