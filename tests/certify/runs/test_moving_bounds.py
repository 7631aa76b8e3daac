"""Clips and noise that follow the updates differ between twin runs, and the proofs pay for it or decline."""

from functools import partial

import numpy as np
import pytest
from certify.runs.convex import convex_settings

from fedwitness.certify import moving_bounds
from fedwitness.certify.certification import certify_run
from fedwitness.certify.request import Sampling, Threat
from fedwitness.data import load_dataset
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import norm
from fedwitness_benchmarks import strikes

QUICK = Sampling(samples=10)
WEIGHTS = 650  # of softmax regression on 8 x 8 pixels
FOLLOWING = {"update_clip": "auto"}
ONE_ROUND = {"rounds": 1, "watermark": {"enabled": False}, "aggregation": FOLLOWING}


def round_of(folder, lengths):
    """A run whose clients all send the same update, each at its own length."""

    def send(length, site, state, round):
        return {name: tensor + length / WEIGHTS**0.5 for name, tensor in state.items()}

    settings = convex_settings(**ONE_ROUND)
    plans = {f"client-{at}": strikes.Plan(partial(send, length)) for at, length in enumerate(lengths)}
    return strikes.train(settings, folder, load_dataset(settings.data), plans)


def test_a_following_clip_is_proved_only_against_attacks_that_leave_it_idle(train):
    run = train(aggregation=FOLLOWING)
    small, large, last = (
        certify_run(run, Threat(**threat), QUICK)["coupling"]
        for threat in ({"poison_ratio": 0.005}, {"scale": 5}, {"scale": 5, "round": 2})
    )
    assert small.proved and last.proved
    assert small.facts["shift"] < small.facts["headroom"] <= Evidence.open(run).latest.typical_norm / 3
    assert "Set aggregation.update_clip to a number" in large.obstacles[0]
    assert not large.levels


@pytest.mark.parametrize(
    ("recorded", "attacked"),
    [
        ([0.001, 0.001, 0.1, 0.3, 0.3], [0.001, 0.001, 0, 0.3, 0.3]),  # lowers the clip, and cuts two others
        ([0.01, 0.01, 0.01, 0.1, 0.1], [9, 0.01, 0.01, 0.1, 0.1]),  # raises it, and frees them
    ],
)
def test_an_attacker_that_moves_the_clip_moves_more_than_its_own_update(tmp_path, recorded, attacked):
    run = round_of(tmp_path / "recorded", recorded)
    ours, theirs = (Evidence.open(each).weights(1) for each in (run, round_of(tmp_path / "twin", attacked)))
    facts = certify_run(run, sampling=QUICK)["clipped-update"].facts
    if_the_clip_were_fixed = 2 * facts["update_clip"] / 5
    assert if_the_clip_were_fixed < norm(ours[name] - theirs[name] for name in ours) <= facts["shift"]


def test_half_of_the_clients_can_raise_a_following_clip_without_limit(train):
    certificate = certify_run(train(aggregation=FOLLOWING), Threat(attackers=2), QUICK)["clipped-update"]
    assert certificate.facts["shift"] is None
    assert not certificate.certified(400).any()


def test_an_attack_on_round_1_pays_for_the_noise_that_it_can_change(train):
    run = train(rounds=3, watermark={"enabled": False})
    first, later = (certify_run(run, Threat(round=round, attackers=2), QUICK)["coupling"] for round in (1, 2))
    assert "level of all the noise" in " ".join(first.assumptions)
    assert first.error > later.error == 0
    # Two of three clients can take the level to its cap, in both rounds that have noise.
    evidence = Evidence.open(run)
    extra = (evidence.start.bounds.noise - evidence.checkpoints[1].noise) * 2 * WEIGHTS**0.5
    assert extra < moving_bounds.noise_shifts(evidence, 1, np.array([2]))[0] < 1.4 * extra


@pytest.mark.parametrize(("model_clip", "proved"), [("auto", False), (5, True)])
def test_a_model_clip_that_an_attack_could_move_must_be_idle(train, model_clip, proved):
    run = train(
        rounds=1,
        training={"optimizer": "adam", "lr": 1.0},
        aggregation={"model_clip": model_clip, "update_clip": 100},
    )
    certificate = certify_run(run, sampling=QUICK)["clipped-update"]
    assert norm(Evidence.open(run).weights(1).values()) > 4.9
    assert certificate.proved == proved
    assert proved or "Set aggregation.model_clip" in certificate.obstacles[0]
