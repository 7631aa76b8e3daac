import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwitness.verification.statistics.allowance import capacity, values_learnt

layers = st.lists(st.tuples(st.integers(1, 1000), st.floats(1e-4, 10), st.floats(0.01, 1)), min_size=1)


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 1e4), layers)
def test_no_split_of_the_update_carries_more_and_none_beats_the_quietest_layer(energy, layers):
    sizes, noises, shares = torch.tensor(layers, dtype=torch.float64).T
    split = sizes @ (energy * shares / shares.sum() / sizes / noises).log1p()
    assert split - 1e-6 <= capacity(energy, sizes, noises) <= energy / noises.min() + 1e-6


def test_a_code_seen_through_noise_scores_what_the_bound_says():
    """The bound is tight for this sender, which is the best there is."""
    size, generator = 40_000, torch.Generator().manual_seed(0)
    code, noise = torch.randn(2, size, generator=generator)
    for ratio in (0.1, 1.0, 30.0):
        seen = ratio**0.5 * code + noise
        carried = capacity(ratio * size, torch.tensor([float(size)]), torch.ones(1))
        bound = values_learnt(torch.tensor(carried), torch.tensor(float(size))).sqrt()
        assert abs(seen @ code / seen.norm() - bound) < 3
