import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from fedwitness.certify.mathematics import crfl_radius


def radius(top, rival, effects, rho=3.0, sigma=0.01, later=1.0):
    divergence = crfl_radius.divergences(effects, crfl_radius.data_lipschitz(rho), sigma, later)[-1]
    return float(
        crfl_radius.radius(crfl_radius.divergence_budget(np.array(top), np.array(rival)), divergence)
    )


def test_a_case_worked_by_hand():
    # (0.9 - 0.1)^2 = 0.64; L^2 = 2 + 4 + 4 = 10; 2 R sum(a^2) = 4 (0.09 + 0.16) = 1.
    expected = math.sqrt(-math.log(0.36) * 0.5**2 / (10 * 0.25))
    assert radius(0.81, 0.01, [0.3, 0.4], rho=2, sigma=0.5, later=0.25) == pytest.approx(expected, rel=1e-11)


def test_the_papers_largest_mnist_radius():
    margin, effect = math.sqrt(math.log(1000) / 2000), 10 / 20 * 30 * 0.001 * 0.05
    assert radius(1 - margin, margin, [effect]) == pytest.approx(1.9858, abs=1e-4)
    assert radius(1 - margin, margin, [effect] * 4) == pytest.approx(1.9858 / 4, abs=1e-4)


@pytest.mark.parametrize(("top", "rival"), [(0.45, 0.55), (0.3, 0.3), (0.0, 1.0)])
def test_overlapping_bounds_give_no_radius(top, rival):
    assert radius(top, rival, [0.001]) == 0


def test_a_round_without_noise_gives_no_radius():
    assert radius(0.9, 0.1, [0.001], sigma=0) == 0


def test_contraction():
    assert crfl_radius.contraction(3.0, 2.0) == pytest.approx(2 * norm.cdf(1.5) - 1)
    assert crfl_radius.contraction(None, 2.0) == crfl_radius.contraction(3.0, 0.0) == 1


@given(st.floats(0.001, 0.49), st.floats(-12, -0.4))
def test_the_budget_is_precise_and_never_rounded_up(rival, exponent):
    top = rival + 10**exponent
    with localcontext(prec=60):
        exact = -(1 - (Decimal(top).sqrt() - Decimal(rival).sqrt()) ** 2).ln()
        found = Decimal(float(crfl_radius.divergence_budget(np.array(top), np.array(rival))))
        assert exact * (1 - Decimal("1e-10")) < found < exact
