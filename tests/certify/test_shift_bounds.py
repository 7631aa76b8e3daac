"""Each step of the derivations in docs/explanation/certificates.md, against random and worst cases."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fedwitness.certify.mathematics import coupling_bound, crfl_radius
from fedwitness.certify.mathematics.clipped_shift import Weights, largest_shifts
from fedwitness.certify.mathematics.majority import majority
from fedwitness.defences.weighing import weigh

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
        assert change <= coupling_bound.gradient_change(norm(trigger), norm(x), norm(weights, 2), flips)


def test_our_constant_holds_where_crfls_does_not():
    weights, x = np.array([[0, 1], [0, -1]]) * 3 / math.sqrt(2), np.array([9.0, 0])
    slope = norm(gradient(weights, x + np.array([0, 1e-6]), 0) - gradient(weights, x, 0)) / 1e-6
    assert (
        3 * crfl_radius.data_lipschitz(3) < slope <= coupling_bound.gradient_change(1e-6, 9, 3, False) / 1e-6
    )


@given(seeds, st.sampled_from([0, 0.5]))
def test_a_step_at_the_safe_rate_never_moves_two_heads_apart(seed, decay):
    random = np.random.default_rng(seed)
    x, heads = random.normal(size=3) * 2, random.normal(size=(2, 2, 3)) * random.exponential(0.1)
    rate = coupling_bound.largest_safe_rate(norm(x), decay)
    first, second = (head - rate * (gradient(head, x, 0) + decay * head) for head in heads)
    assert norm(first - second) <= norm(heads[0] - heads[1]) * (1 + 1e-12)


def test_a_step_just_above_the_safe_rate_can():
    x, head = np.array([2.0]), np.array([[1e-3], [-1e-3]])
    rate = 1.01 * coupling_bound.largest_safe_rate(2, 0)
    first, second = (each - rate * gradient(each, x, 0) for each in (head, -head))
    assert norm(first - second) > 2 * norm(head)


def test_clipping_an_update_can_move_two_models_apart():
    # Gradient descent on x^2 / 2 - y, which is convex and smooth.
    models = np.array([[1.0, 0.0], [1.01, -0.05]])
    first, second = (model + clipped(np.array([-model[0], 1.0]), 1.0) for model in models)
    assert norm(first - second) > norm(models[0] - models[1])


@given(seeds, st.integers(1, 3), st.integers(0, 3), st.sampled_from([0, 0.4, 1]))
def test_no_claims_or_silences_move_more_of_the_mean_than_the_bound(seed, attackers, liars, declared):
    random, most = np.random.default_rng(seed), 1000
    count = random.integers(attackers + 1, 9)
    names = list(range(count + 1))  # the last did not reply in the recorded round
    claims = dict(enumerate(random.integers(1, random.choice([3, 30, most]), count).tolist()))
    sizes = {name: int(random.integers(1, 50)) for name in names if random.random() < declared}
    bound = Weights(
        [claim for name, claim in claims.items() if name not in sizes],
        [size for name, size in sizes.items() if name in claims],
        [size for name, size in sizes.items() if name not in claims],
        most * (len(sizes) < len(names)),
        liars,
    ).moved_share(attackers)

    def shares(told):
        weights = weigh(told, liars, sizes)
        return np.array([weights.get(name, 0) for name in names]) / sum(weights.values())

    for _ in range(40):
        bad = random.choice(names, attackers, replace=False).tolist()
        told = claims | {name: int(random.choice([0, 1, 2, 20, most, most])) for name in bad}
        kept = np.minimum(shares(claims), shares({name: claim for name, claim in told.items() if claim}))
        assert 1 - np.delete(kept, bad).sum() <= bound + 1e-12


def test_the_moved_share_is_exact_for_clients_of_one_size():
    assert Weights([], [1] * 4).moved_share(3) == pytest.approx(3 / 4)
    assert Weights([100] * 5, [], most=1000).moved_share(1) == pytest.approx(1000 / 1400)
    cut = weigh(dict(enumerate([10**7] + [100] * 20)), 3, {})  # the attacker joins the round
    assert Weights([100] * 20, [], most=10**7, liars=3).moved_share(1) == pytest.approx(
        cut[0] / sum(cut.values())
    )


def test_with_equal_weights_the_bound_is_twice_the_clip_times_the_share():
    shifts = largest_shifts(np.arange(3) / 4, 0.5, np.full(3, 0.5), np.zeros(3))
    assert shifts == pytest.approx([0, 0.25, 0.5])


@given(seeds, st.floats(1, 30), st.floats(1, 30), st.sampled_from([0.5, math.inf]))
def test_the_shift_covers_every_attack_in_place_of_a_recorded_one_or_beside_it(seed, was, scale, clip):
    random = np.random.default_rng(seed)
    honest, deviation = random.uniform(-0.2, 0.2, 2), 0.1 * 0.05 * 2 * math.sqrt(2)  # in one dimension
    sent = was * (honest[0] + random.choice([-1, 1]) * deviation)
    recorded = coupling_bound.RecordedAttack(coupling_bound.Poisoning(0, 0.05, was, True), 0.5, abs(sent))
    attacked = coupling_bound.AttackedRound(0.1, 2, 1, abs(honest[1]), clip)
    bound = attacked.shift(coupling_bound.Poisoning(0, 0.05, scale, True), 0.5, recorded)
    for attacker, sign, factor, first in product((0, 1), (-1, 1), (1, was, scale), (sent, honest[0])):
        twin = np.array([first, honest[1]])
        twin[attacker] = min(factor, scale) * (honest[attacker] + sign * deviation)
        moved = twin.clip(-clip, clip).mean() - np.clip([sent, honest[1]], -clip, clip).mean()
        assert abs(moved) <= bound * (1 + 1e-9)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=6))
def test_a_majority_tolerates_exactly_as_many_models_as_it_says(labels):
    (winner,), (tolerated,) = majority(np.array(labels)[:, None], 3)
    ballots = np.array(list(product(range(3), repeat=len(labels))))
    changed = (ballots != labels).sum(1)
    overturned = np.array([np.bincount(ballot).argmax() != winner for ballot in ballots])
    assert changed[overturned].min() == tolerated + 1
