import numpy as np
import pytest
from scipy.stats import binom, norm

from fedwitness.certify.mathematics.votes import ABSTAIN, bound_shares, lower_bound


def shares(selection, estimation, alpha=0.001, bound="clopper-pearson"):
    return bound_shares(np.array([selection]), np.array([estimation]), alpha, bound)


@pytest.mark.parametrize(
    ("bound", "top"), [("clopper-pearson", 0.001 ** (1 / 1000)), ("hoeffding", 0.941230299988081)]
)
def test_unanimous_votes_give_the_textbook_bound_rounded_down(bound, top):
    found = shares([0, 100, 0], [0, 1000, 0], bound=bound)
    assert found.predictions == [1]
    assert top - 1e-11 < found.top[0] < top
    assert found.rival == pytest.approx(1 - top)
    assert found.reach(0.5) == pytest.approx(0.5 * norm.ppf(top))


@pytest.mark.parametrize("votes", [1, 17, 99])
def test_clopper_pearson_is_the_exact_binomial_bound(votes):
    share = lower_bound(np.array(votes), np.array(100), 0.01, "clopper-pearson")
    assert binom.sf(votes - 1, 100, share) == pytest.approx(0.01)


@pytest.mark.parametrize("estimation", [[520, 480], [100, 900], [0, 1000]])
def test_it_abstains_unless_the_selected_class_clearly_leads(estimation):
    found = shares([60, 40], estimation)
    assert found.predictions == [ABSTAIN]
    assert found.reach(1.0) == [0]


def test_a_class_with_less_than_half_wins_over_scattered_rivals():
    found = shares([40, *[10] * 6], [400, *[100] * 6])
    assert found.predictions == [0]
    assert 0.1 < found.rival[0] < found.top[0] < 0.4


@pytest.mark.parametrize("bound", ["clopper-pearson", "hoeffding"])
@pytest.mark.parametrize("truth", [[0.5, 0.5], [0.4, 0.2, 0.2, 0.2], [0.1] * 10, [0.9, 0.07, 0.03]])
def test_the_bounds_fail_no_more_often_than_alpha(truth, bound):
    random, truth = np.random.default_rng(0), np.array(truth)
    selection, estimation = (random.multinomial(count, truth, 4000) for count in (20, 200))
    found, chosen = bound_shares(selection, estimation, 0.1, bound), selection.argmax(1)
    rivals = np.where(np.arange(len(truth)) == chosen[:, None], 0, truth).max(1)
    assert ((found.top > truth[chosen]) | (found.rival < rivals)).mean() <= 0.1
