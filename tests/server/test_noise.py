"""The conditions of the theorem: the ledger's mu bounds what one reply does to a round, under every rule."""

import json
import math

import pytest
import torch
from torch import nn

from fedwitness.defences.notices import run_notices
from fedwitness.evidence.entries import Disclosure
from fedwitness.randomness import _seeded
from fedwitness.server.noise import AMPLE_MU
from fedwitness.server.opening import open_run
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.tensors import norm

WEIGHT, MEAN, VARIANCE = "0.weight", "1.running_mean", "1.running_var"


@pytest.fixture
def start(tmp_path):
    opened = []

    def start(tables=None, norms=True, **aggregation):
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(64) if norms else nn.Identity()
        model = nn.Sequential(nn.Linear(40, 64), middle, nn.ReLU(), nn.Linear(64, 3))
        model.register_buffer("scale", torch.ones(3))
        settings = parse_settings({"device": "cpu", "aggregation": aggregation} | (tables or {}))
        opened.append(open_run(tmp_path / str(len(opened)), settings, model, (40,), 3))
        return opened[-1]

    yield start
    for issuer in opened:
        issuer.run.close()


def changes(count, size=0.01, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [{WEIGHT: size * torch.randn(64, 40, generator=generator)} for _ in range(count)]


def play(issuer, changes, claims=None):
    """One round, in which a client with a change of None sits out. Gives the step and its disclosure."""
    before, run = issuer.reference, issuer.run
    round = TrainingRound(issuer, run.latest.round + 1, rule_for(issuer))
    for at, change in enumerate(changes):
        if change is not None:
            reply = {name: t + change.get(name, 0) for name, t in round.copy_for(f"c{at}").items()}
            round.accept(f"c{at}", reply, claims[at] if claims else 100)
    after = round.finish(lambda _: None, last=True)
    return {name: after[name] - before[name] for name in before}, run.of_kind(Disclosure)[-1]


@pytest.mark.parametrize("count", [1, 2, 5, 13])
@pytest.mark.parametrize("rule", ["fedavg", "rfa", "median", "trimmed-mean", "krum"])
def test_two_updates_of_a_client_move_a_round_apart_by_no_more_than_their_two_mus(start, rule, count):
    """Both are within their mu of one stand-in, and the twins get the same noise."""
    steps, mus = [], []
    for own in changes(2, 0.02, seed=1):
        with _seeded("twins"):
            issuer = start(rule=rule, noise=0.001, update_clip=10.0)
            step, disclosed = play(issuer, [own, *changes(count - 1)])
        steps.append(step[WEIGHT])
        mus.append(disclosed.mu["c0"])
    distance = norm([steps[0] - steps[1]]) / 0.001
    assert distance <= sum(mus)
    assert rule == "krum" or distance > sum(mus) / 4


def test_a_mean_is_charged_its_share_of_the_update_and_gets_noise_in_its_last_round(start):
    updates = [*changes(1), {}, {}]
    step, disclosed = play(start(noise=0.002, update_clip="off"), updates, [200, 100, 100])
    assert disclosed.mu["c0"] == pytest.approx(0.5 * norm(updates[0].values()) / 0.002, abs=0.03)
    assert disclosed.mu["c1"] <= 0.02
    assert (step[WEIGHT] - 0.5 * updates[0][WEIGHT]).std() == pytest.approx(0.002, rel=0.06)


def test_what_no_client_moves_gets_no_noise_and_costs_bits(start):
    issuer = start(norms=False)
    step, some = play(issuer, changes(3))
    assert [name for name, change in step.items() if change.any()] == [WEIGHT]
    moved = [dict.fromkeys([*issuer.run.start.trainable, "scale"], 0.001)] * 3
    _, every = play(issuer, moved)
    _, again = play(issuer, changes(3))
    assert again.bits["c0"] == every.bits["c0"] + 4 + 1
    assert some.bits["c0"] > again.bits["c0"]  # a first claim is news


def test_statistics_get_noise_in_their_own_units_and_count_towards_mu(start):
    def play_with(spread, deviation):
        generator = torch.Generator().manual_seed(0)
        means = [
            {MEAN: spread * torch.randn(64, generator=generator), VARIANCE: deviation**2 - 1}
            for _ in range(5)
        ]
        return play(start(), means)

    (narrow, little), (wide, same), (_, more) = play_with(0.01, 0.1), play_with(1, 10), play_with(0.1, 0.1)
    assert little.mu["c0"] == pytest.approx(same.mu["c0"], rel=0.3) and more.mu["c0"] > 5 * little.mu["c0"]
    for step, variance in ((narrow, 0.01), (wide, 100)):
        assert 1e-3 < ((1 + step[VARIANCE]) / variance).log().std() < 0.1


def test_topagg_is_charged_for_the_signs_that_one_ballot_can_turn(start):
    step, disclosed = play(start({"clients": {"count": 3}}, False, rule="topagg", noise=0.0001), changes(3))
    assert 0 < disclosed.mu["c0"] <= 0.002 * math.sqrt(282) / 0.0001 + 0.02
    assert step[WEIGHT].abs().max() == pytest.approx(0.002, abs=0.0006)


def test_a_private_round_is_charged_by_its_multiplier(start):
    issuer = start({"privacy": {"noise_multiplier": 0.5}, "clients": {"count": 3}}, False)
    assert play(issuer, changes(3))[1].mu == {"c0": 2, "c1": 2, "c2": 2}


def test_the_noise_is_fixed_before_a_round_and_falls_with_the_updates(start):
    with _seeded("twins"):
        short = play(start(), changes(4, 1e-4))[1]
    with _seeded("twins"):
        issuer = start()
        assert play(issuer, changes(4, 1.0))[1].noise == short.noise
    issuer = start()
    first, second = (play(issuer, changes(4, 1e-4))[1] for _ in range(2))
    assert second.noise < first.noise / 4 and AMPLE_MU / 2.1 < max(second.mu.values()) <= 1.05 * AMPLE_MU


def test_long_updates_can_double_a_classifiers_noise_and_no_more(start):
    issuer = start({"watermark": {"budget": 0.005}}, norms=False, update_clip="off", model_clip="off")
    cancelling = [*changes(1, 0.1), *changes(1, -0.1)]
    first, *later = (play(issuer, cancelling)[1].noise for _ in range(4))
    assert [each / first for each in later] == pytest.approx([2, 2, 2], rel=0.25)


@pytest.mark.parametrize("trick", ["claim", "long update", "joining late"])
def test_one_round_of_a_trick_hardly_raises_a_clients_mu(start, trick):
    def mu(cheats):
        issuer, updates = start(noise=0.001), changes(6)
        play(issuer, [None, *updates[1:]] if trick == "joining late" else updates)
        long = changes(1, 1.0) if cheats and trick == "long update" else updates[:1]
        claims = [10**7 if cheats and trick != "long update" else 100, *[100] * 5]
        return play(issuer, [*long, *updates[1:]], claims)[1].mu["c0"]

    assert mu(True) <= {"claim": 1.25, "long update": 1.4, "joining late": 2}[trick] * mu(False)


def test_a_site_with_most_of_the_data_keeps_its_weight_and_its_longer_updates(start):
    issuer, updates = start(), [*changes(1, 0.06), *changes(2, seed=1)]
    for _ in range(3):
        play(issuer, updates, [3600, 200, 200])
        large = issuer.run.latest.contributions[0]
        assert large.weight == pytest.approx(0.9) and large.norm < large.clip


def test_an_honest_site_recovers_from_a_round_with_few_examples(start):
    issuer, counted = start(), []
    for claim in (3600, 5, 3600, 5, 5, 3600, 3600):
        play(issuer, changes(3), [claim, 200, 200])
        counted.append(issuer.run.latest.contributions[0].counted)
    assert counted == [3600, 5, 3600, 5, 5, 200, 250]


def test_round_1_and_status_say_if_trained_models_will_not_trace(start, caplog, cli):
    fine, swamped = start(), start()
    play(fine, changes(10, 0.002))
    assert not caplog.records and not run_notices(fine.run)
    play(swamped, changes(3, 0.5))
    assert "round 1: the models that c0, c1, c2 trained in this round may not trace" in caplog.text
    assert "Raise watermark.budget" in cli("status", swamped.run.folder).out
    for issuer, traces in ((fine, True), (swamped, False)):
        sites = json.loads(cli("status", issuer.run.folder, "--json").out)["sites"]
        assert {site["margin"] > 1 for site in sites} == {traces}
