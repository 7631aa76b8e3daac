import csv
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings
from scipy.stats import norm

from fedwitness.certify.certification import certify_run
from fedwitness.certify.mathematics.group_privacy import limit_from_epsilon, limit_from_gaussian
from fedwitness.certify.request import Sampling, Threat
from fedwitness.certify.results import summary_rows, write_results
from fedwitness.privacy.accounting import epsilon_spent
from fedwitness.simulation.simulate import simulate

QUICK = Sampling(samples=10, alpha=0.05)
shares = st.floats(0.51, 0.9999)


def private_run(folder, noise=40, **changes):
    settings = small_settings(
        rounds=1,
        data={"size": 8, "train_limit": 40, "test_limit": 50},
        model={"name": "softmax"},
        clients={"count": 2},
        watermark={"enabled": False},
        aggregation={"update_clip": 1e-6},  # so that the runs agree, whatever their noise
        privacy={"noise_multiplier": noise},
        **changes,
    )
    return simulate(settings, folder)


@pytest.fixture(scope="module")
def repeats(tmp_path_factory):
    return [private_run(tmp_path_factory.mktemp("repeat") / "run") for _ in range(12)]


@given(shares, st.floats(0.05, 2), st.floats(1e-8, 1e-2))
def test_the_published_limit_is_where_step_by_step_group_privacy_gives_out(top, epsilon, delta):
    limit = limit_from_epsilon(np.array(top), np.array(1 - top), epsilon, delta)
    low, high, steps = top, 1 - top, 0
    while low > high:
        low, high, steps = (low - delta) * math.exp(-epsilon), high * math.exp(epsilon) + delta, steps + 1
    assert steps == math.ceil(limit)


@given(shares, st.floats(0.02, 2))
def test_the_gaussian_limit_is_exact_for_a_threshold_and_never_below_the_published_one(top, mu):
    limit = limit_from_gaussian(np.array(top), np.array(1 - top), mu)
    assert norm.sf(0, loc=norm.ppf(top) - limit * mu) == pytest.approx(0.5)
    published = limit_from_epsilon(np.array(top), np.array(1 - top), epsilon_spent(1 / mu, 1, 1e-5), 1e-5)
    assert math.ceil(limit) >= math.ceil(published)


def test_unanimous_runs_certify_what_their_number_and_noise_allow(repeats):
    certificate = certify_run(repeats, sampling=QUICK)["privacy"]
    assert certificate.proved
    assert not certificate.facts["too_weak"]
    # Clopper-Pearson for 12 of 12, and a client that shifts the training by 1/40 of a deviation.
    limit = 40 * norm.ppf((0.05 / 10) ** (1 / 12))
    # An attacker can turn its update round, which shifts the training twice as far as leaving does.
    assert np.nanmax(certificate.levels[0].tolerated) == math.floor(limit / 2) == 7


def test_the_sentence_the_table_and_the_rows_give_the_same_number(repeats, tmp_path):
    result = certify_run(repeats, Threat(attackers=7), QUICK)
    result = replace(result, labels=result["privacy"].predictions)  # so that every answer counts
    write_results(result, tmp_path)
    with (tmp_path / "examples.csv").open() as file:
        rows = {(row["certified"], row["agent"]) for row in csv.DictReader(file)}
    assert "any 7 clients" in result["privacy"].covers
    assert "no single model" in result["privacy"].covers
    assert summary_rows(result)[-1][-1] == "7"
    assert rows == {("1", "7")}


def test_it_says_when_it_is_too_weak(repeats):
    result = certify_run(repeats, Threat(attackers=8), QUICK)
    assert result["privacy"].certified_accuracy(result.labels) == 0
    assert "too weak" in result["privacy"].covers
    assert "at least 13 runs" in result["privacy"].covers
    assert (certify_run(repeats[:3], sampling=QUICK)["privacy"].predictions == -1).all()


def test_it_is_not_proved_without_independent_repeats(repeats, tmp_path):
    others = {
        "one run only": [],
        "given twice": [shutil.copytree(repeats[0], tmp_path / "copy")],
        "differ in privacy": [private_run(tmp_path / "weaker", noise=1)],
        "differ in seed": [private_run(tmp_path / "reseeded", seed=1)],
    }
    for reason, more in others.items():
        certificate = certify_run([repeats[0], *more], sampling=QUICK)["privacy"]
        assert reason in certificate.obstacles[0]
        assert not certificate.levels
