"""Each step of the derivations in docs/certificates.md, against random and worst cases."""

import math
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fedwitness.certify import coupling, crfl
from fedwitness.certify.clipped import largest_shifts
from fedwitness.certify.majority import majority

norm = np.linalg.norm
seeds = st.integers(0, 2**32 - 1)


def gradient(weights, x, label):
    return np.outer(softmax(weights @ x) - np.eye(len(weights))[label], x)


def clipped(vector, bound):
    return vector * min(1, bound / norm(vector))


@given(seeds, st.booleans(), st.floats(-3, 1))
def test_poisoning_changes_a_gradient_by_no_more_than_the_bound(seed, flips, exponent):
    random = np.random.default_rng(seed)
    for _ in range(20):
        weights, x = random.normal(size=(3, 2)) * random.exponential(), random.normal(size=2) * 3
        trigger = random.normal(size=2) * 10**exponent
        change = norm(gradient(weights, x + trigger, int(flips)) - gradient(weights, x, 0))
        assert change <= coupling.gradient_change(norm(trigger), norm(x), norm(weights, 2), flips)


def test_our_constant_holds_where_crfls_does_not():
    weights, x = np.array([[0, 1], [0, -1]]) * 3 / math.sqrt(2), np.array([9.0, 0])
    slope = norm(gradient(weights, x + np.array([0, 1e-6]), 0) - gradient(weights, x, 0)) / 1e-6
    assert 3 * crfl.data_lipschitz(3) < slope <= coupling.gradient_change(1e-6, 9, 3, False) / 1e-6


@given(seeds, st.sampled_from([0, 0.5]))
def test_a_step_at_the_safe_rate_never_moves_two_heads_apart(seed, decay):
    random = np.random.default_rng(seed)
    x, heads = random.normal(size=3) * 2, random.normal(size=(2, 2, 3)) * random.exponential(0.1)
    rate = coupling.largest_safe_rate(norm(x), decay)
    first, second = (head - rate * (gradient(head, x, 0) + decay * head) for head in heads)
    assert norm(first - second) <= norm(heads[0] - heads[1]) * (1 + 1e-12)


def test_a_step_just_above_the_safe_rate_can():
    x, head = np.array([2.0]), np.array([[1e-3], [-1e-3]])
    rate = 1.01 * coupling.largest_safe_rate(2, 0)
    first, second = (each - rate * gradient(each, x, 0) for each in (head, -head))
    assert norm(first - second) > 2 * norm(head)


def test_clipping_an_update_can_move_two_models_apart():
    # Gradient descent on x^2 / 2 - y, which is convex and smooth.
    models = np.array([[1.0, 0.0], [1.01, -0.05]])
    first, second = (model + clipped(np.array([-model[0], 1.0]), 1.0) for model in models)
    assert norm(first - second) > norm(models[0] - models[1])


@given(seeds, st.integers(1, 3), st.sampled_from([1, 5]))
def test_no_replies_or_silences_move_the_mean_further_than_the_bound(seed, attackers, limit):
    random = np.random.default_rng(seed)
    weights, updates = random.integers(1, limit + 1, 5), random.uniform(-0.6, 0.6, 5)
    bound = largest_shifts(weights, limit, abs(updates).max(), 1.0)[attackers]
    for chosen, update, claim in product(combinations(range(5), attackers), (-1, 1), (0, 1, limit)):
        bad = np.isin(range(5), chosen)
        twin = np.average(np.where(bad, update, updates), weights=np.where(bad, claim, weights))
        assert abs(twin - np.average(updates, weights=weights)) <= bound + 1e-12


def test_with_equal_weights_the_bound_is_twice_the_clip_times_the_share():
    assert largest_shifts([1] * 4, 1, 7.0, 0.5) == pytest.approx([0, 0.25, 0.5, 0.75])


@given(st.lists(st.integers(0, 2), min_size=2, max_size=6))
def test_a_majority_tolerates_exactly_as_many_models_as_it_says(labels):
    (winner,), (tolerated,) = majority(np.array(labels)[:, None], 3)
    ballots = np.array(list(product(range(3), repeat=len(labels))))
    changed = (ballots != labels).sum(1)
    overturned = np.array([np.bincount(ballot).argmax() != winner for ballot in ballots])
    assert changed[overturned].min() == tolerated + 1
