import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedwitness.privacy.topagg import Votes, agreed_signs, compress, noisy_tally, sensitivity, tally


def distance(first, second, dimension):
    return (tally(first, dimension) - tally(second, dimension)).double().norm().item()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    arrays(np.float32, (5, 9), elements=st.floats(width=32)),
    st.integers(1, 9),
    st.sampled_from([1e-5, 1.0, math.inf]),
)
def test_one_voter_moves_the_tally_by_at_most_the_sensitivity(gradients, top_k, clip):
    votes = compress(torch.from_numpy(gradients), top_k, clip)
    first, replaced, removed = (
        Votes(votes.indices[rows], votes.positive[rows]) for rows in ([0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2])
    )
    assert distance(first, replaced, 9) <= sensitivity(top_k) + 1e-12
    assert distance(first, removed, 9) == pytest.approx(sensitivity(top_k) / 2)


def test_an_opposite_gradient_reaches_the_sensitivity():
    gradient = torch.arange(1.0, 11.0)[None]
    assert distance(compress(gradient, 4, 0.1), compress(-gradient, 4, 0.1), 10) == sensitivity(4) == 4


def test_a_voter_with_nan_or_a_huge_gradient_leaves_the_others_votes_alone():
    gradients = torch.tensor([[2.0, -2.0, 0.1], [math.nan] * 3, [1e30, math.inf, -math.inf]])
    votes = compress(gradients.repeat(50, 1), 2, math.inf)
    assert tally(Votes(votes.indices[::3], votes.positive[::3]), 3).tolist() == [50, -50, 0]
    assert tally(Votes(votes.indices[2::3], votes.positive[2::3]), 3).tolist() == [0, 50, -50]


def test_signs_average_to_the_clipped_and_normalised_top_k():
    gradients = torch.tensor([[8.0, -2.0, 1.0, 0.5], [0.0, 0.1, -0.2, 0.4]]).expand(40_000, 2, 4)
    mean = tally(compress(gradients, 3, 4.0), 4) / 40_000
    assert torch.allclose(mean, torch.tensor([[1, -0.5, 0.25, 0], [0, 0.25, -0.5, 1]]), atol=0.035)


@pytest.mark.parametrize("dimension", [5, 1 << 21])
def test_a_repeated_coordinate_counts_once(dimension):
    votes = Votes(torch.full((3, 5), 2), torch.ones(3, 5, dtype=torch.bool))
    assert tally(votes, dimension)[:4].tolist() == [0, 0, 3, 0]


def test_dense_and_sparse_votes_are_tallied_alike():
    votes = compress(torch.randn(300, 2, 12, generator=torch.Generator().manual_seed(0)), 5, 1.0)
    assert torch.equal(tally(votes, 12), tally(votes, 1000)[:, :12])


@pytest.mark.parametrize(("index", "sign"), [(4, True), (-1, True), (0, 100), (0.0, True)])
def test_malformed_votes_are_refused(index, sign):
    with pytest.raises(ValueError, match="vote"):
        tally(Votes(torch.tensor([[index]]), torch.tensor([[sign]])), 4)


def test_noise_covers_every_coordinate_even_those_without_votes():
    votes = compress(torch.ones(7, 50_000), 1, 1.0)
    assert (noisy_tally(votes, 50_000, 3.0) - tally(votes, 50_000)).std() == pytest.approx(3, rel=0.03)


def test_threshold_keeps_the_signs_of_large_tallies():
    assert agreed_signs(torch.tensor([-9.0, -4.9, 0.0, 4.9, 5.0]), 5).tolist() == [-1, 0, 0, 0, 1]
