import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fedwitness.privacy.accounting import epsilon_spent, noise_for_budget


def exact_delta(epsilon, mu):
    """Balle and Wang (2018), Theorem 8, for Gaussians whose means are `mu` standard deviations apart."""
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(0.5, 200), st.integers(1, 2000), st.floats(1e-10, 1e-3))
def test_epsilon_is_the_closed_form_rounded_up(multiplier, steps, delta):
    epsilon, mu = epsilon_spent(multiplier, steps, delta), math.sqrt(steps) / multiplier
    assert exact_delta(epsilon, mu) <= delta < exact_delta(epsilon * (1 - 1e-6), mu)


@pytest.mark.parametrize(("multiplier", "rate"), [(0.1, 0.5), (0.6, 0.01), (1.0, 0.2), (8.0, 0.9)])
def test_one_sampled_step_matches_its_closed_form(multiplier, rate):
    def delta_at(epsilon):
        return rate * exact_delta(math.log1p(math.expm1(epsilon) / rate), 1 / multiplier)

    epsilon = epsilon_spent(multiplier, 1, 1e-5, rate)
    assert delta_at(epsilon) <= 1e-5 < delta_at(0.99 * epsilon)


def test_many_sampled_steps_approach_the_unsampled_figure_as_the_rate_nears_one():
    assert epsilon_spent(5, 50, 1e-5, 0.999) == pytest.approx(epsilon_spent(5, 50, 1e-5), rel=0.005)
    assert epsilon_spent(5, 50, 1e-5, 0.1) < epsilon_spent(5, 50, 1e-5) / 8


def test_the_ends_of_the_range():
    assert epsilon_spent(1, 0, 1e-5) == 0
    assert epsilon_spent(0, 1, 1e-5, 0.5) == math.inf
    assert epsilon_spent(1e-4, 100, 1e-5, 0.5) > 1e9


@pytest.mark.parametrize(("epsilon", "rate"), [(0.05, 1.0), (1.0, 1.0), (500.0, 1.0), (2.0, 0.2)])
def test_the_noise_for_a_budget_stays_just_inside_it(epsilon, rate):
    multiplier = noise_for_budget(epsilon, 6, 1e-5, rate)
    assert epsilon_spent(multiplier, 6, 1e-5, rate) <= epsilon
    assert epsilon_spent(0.999 * multiplier, 6, 1e-5, rate) > epsilon


@pytest.mark.parametrize(
    "arguments",
    [
        (-1, 1, 1e-5),
        (math.nan, 1, 1e-5),
        (1, -1, 1e-5),
        (1, 1, 0),
        (1, 1, 1),
        (1, 1, 1e-5, 0),
        (1, 1, 0.1, 2),
    ],
)
def test_meaningless_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must"):
        epsilon_spent(*arguments)
