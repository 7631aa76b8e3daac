import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedwitness.defences.clipping import Bounds, clip, typical_norm, typical_norm_range
from fedwitness.settings.aggregation import AggregationSettings
from fedwitness.tensors import norm

seeds = st.integers(0, 2**31)


def drawn(seed, scale, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"weight": (5, 3), "bias": (5,), "gain": ()}
    return {
        name: (scale * torch.randn(shape, generator=generator)).to(dtype) for name, shape in shapes.items()
    }


@given(seeds, st.integers(-20, 37), st.floats(1e-6, 1e6), st.sampled_from([torch.float32, torch.bfloat16]))
def test_result_is_within_the_bound_and_points_the_same_way(seed, exponent, bound, dtype):
    tensors = drawn(seed, 10.0**exponent, dtype)
    clipped, before = clip(tensors, bound)
    after = norm(clipped.values())
    assert before == norm(tensors.values())
    assert 0.98 * min(before, bound) <= after <= bound
    for name, tensor in tensors.items():
        assert clipped[name].dtype == dtype
        torch.testing.assert_close(
            clipped[name].double() / after, tensor.double() / before, atol=0.01, rtol=0
        )


@given(seeds, seeds, st.floats(0.1, 10))
def test_clipping_never_moves_two_models_apart(first, second, bound):
    one, other = drawn(first, 1), drawn(second, 0.5)
    near, far = clip(one, bound)[0], clip(other, bound)[0]
    assert norm(near[n] - far[n] for n in one) <= norm(one[n] - other[n] for n in one) + 1e-5 * bound


def test_a_short_vector_is_left_exactly_as_it_is():
    tensors = drawn(0, 1)
    assert clip(tensors, norm(tensors.values()))[0] is tensors
    assert clip(tensors, None)[0] is tensors


def test_model_bound_follows_crfls_schedule_up_to_its_cap():
    settings = AggregationSettings(model_clip=2, model_clip_slope=0.1, model_clip_max=5)
    bounds = Bounds.resolve(settings, drawn(0, 1))
    assert [bounds.rho(t) for t in (1, 10, 100)] == pytest.approx([2.1, 3, 5])


@given(st.lists(st.floats(0, 100), max_size=9), st.integers(0, 3), st.data())
def test_attackers_keep_the_typical_norm_within_its_range(votes, attackers, data):
    gone = data.draw(st.sets(st.integers(0, 8), max_size=attackers))
    added = data.draw(st.lists(st.sampled_from([0.0, 50.0, 1e30]), max_size=attackers))
    low, high = typical_norm_range(votes, attackers)
    assert low <= typical_norm([vote for at, vote in enumerate(votes) if at not in gone] + added) <= high


def test_private_auto_bounds_scale_with_the_model_alone_and_off_is_no_bound():
    small, large = (Bounds.resolve(AggregationSettings(), drawn(0, s), private=True) for s in (10, 100))
    assert not small.follows_updates
    assert (large.update_clip, large.rho(3), large.noise) == pytest.approx(
        (10 * small.update_clip, 10 * small.rho(3), 10 * small.noise)
    )
    off = Bounds.resolve(AggregationSettings(update_clip="off", model_clip=False, noise=0), drawn(0, 1))
    assert (off.update_clip, off.rho(1), off.noise) == (None, None, 0)
