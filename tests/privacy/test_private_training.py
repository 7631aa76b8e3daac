"""Client-level privacy in whole runs: what is spent, what is reported, and what is refused."""

import json
import math

import pytest
import torch
from runs import small_settings
from scipy.stats import norm

from fedwitness.errors import InputError
from fedwitness.evidence.entries import Spend
from fedwitness.evidence.reading import Evidence
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.spending import privacy_statement, rounded_up
from fedwitness.simulation.simulate import simulate

CONFIG = """
rounds = 3
data = {name = "fashion-mnist-sample", size = 8, train_limit = 80, test_limit = 20}
model = {name = "softmax"}
clients = {count = 4}
simulation = {backend = "inline"}
"""


def tiny(**changes):
    quick = {
        "data": {"size": 8, "train_limit": 80},
        "model": {"name": "softmax"},
        "watermark": {"enabled": False},
    }
    return small_settings(**quick | changes)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_run_reports_the_closed_form_of_its_composed_gaussians(cli, tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG + "privacy = {epsilon = 2, delta = 1e-6}")
    result = cli("simulate", tmp_path / "run.toml", "--out", tmp_path / "run")
    assert result.code == 0
    assert "epsilon 2 at delta 1e-06" in result.out
    run = Evidence.open(tmp_path / "run")
    for line, checkpoint in zip(metrics(run.folder), run.checkpoints[1:], strict=True):
        epsilon, mu = line["epsilon"], math.sqrt(line["round"]) / checkpoint.facts["noise_multiplier"]
        delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
        assert 0.999e-6 < delta <= 1e-6
        assert checkpoint.facts["epsilon"] == epsilon
        assert {(c.examples, c.norm) for c in checkpoint.contributions} == {(None, None)}
    assert 1.999 < epsilon <= 2
    assert cli("ledger", "verify", run.folder).code == 0


def test_a_run_without_a_guarantee_says_so(cli, tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG)
    assert "Privacy: no guarantee" in cli("simulate", tmp_path / "run.toml", "--out", tmp_path / "run").out
    assert [line["epsilon"] for line in metrics(tmp_path / "run")] == [None] * 3


def test_every_round_gets_its_noise_the_last_one_too(tmp_path):
    settings = tiny(rounds=2, privacy={"noise_multiplier": 400}, aggregation={"update_clip": 0.5})
    run = Evidence.open(simulate(settings, tmp_path / "run"))
    for model in (1, 2):
        step = run.weights(model)["head.weight"] - run.weights(model - 1)["head.weight"]
        assert step.std() == pytest.approx(400 * 0.5 / 4, rel=0.18)


def test_more_rounds_on_a_resume_buy_no_more_budget(tmp_path, caplog):
    simulate(tiny(rounds=2, privacy={"epsilon": 1}), tmp_path / "run")
    simulate(tiny(rounds=5, privacy={"epsilon": 1}), tmp_path / "run", resume=True)
    assert len(metrics(tmp_path / "run")) == 2
    assert "training stops after round 2" in caplog.text
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        simulate(tiny(rounds=5, privacy={"epsilon": 9}), tmp_path / "run", resume=True)


def test_a_given_noise_level_trains_until_the_budget_is_gone(tmp_path):
    # One, two and three rounds at this noise cost 0.73, 1.06 and 1.33.
    simulate(tiny(rounds=9, privacy={"epsilon": 1.2, "noise_multiplier": 5}), tmp_path / "run")
    assert [round(line["epsilon"], 2) for line in metrics(tmp_path / "run")] == [0.73, 1.06]


@pytest.mark.parametrize("rule", ["fedavg", "topagg"])
def test_a_round_that_crashed_after_its_noise_is_paid_for(tmp_path, monkeypatch, rule):
    settings = tiny(privacy={"epsilon": 1}, aggregation={"rule": rule})
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "commit", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            simulate(settings, tmp_path / "run")
    run = Evidence.open(simulate(settings, tmp_path / "run", resume=True))
    assert [spend.round for spend in run.of_kind(Spend)] == [1, 1, 2]
    assert run.latest.round == 2
    assert 0.999 < run.latest.facts["epsilon"] <= 1


@pytest.mark.unseeded
def test_sampling_ignores_the_seed_and_reports_both_epsilons(tmp_path):
    settings = tiny(rounds=1, clients={"count": 60}, privacy={"noise_multiplier": 2, "sampling_rate": 0.5})
    runs = [Evidence.open(simulate(settings, tmp_path / name)) for name in "ab"]
    drawn = [{copy.client for copy in run.copies} for run in runs]
    assert drawn[0] != drawn[1]
    assert 7 < len(drawn[0]) < 53
    assert [c.row for c in runs[0].clients.values()] == [
        runs[1].clients[name].row for name in runs[0].clients
    ]
    assert len(runs[0].clients) == 60
    facts = runs[0].latest.facts
    assert facts["epsilon"] < 0.7 * facts["epsilon_if_sampling_known"]
    assert "who was sampled" in privacy_statement(runs[0])


def test_a_round_in_which_nobody_is_drawn_still_gives_a_noisy_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fedwitness.randomness.SecretRandom.random", lambda self: 0.99)
    settings = tiny(rounds=1, privacy={"noise_multiplier": 2, "sampling_rate": 0.5})
    run = Evidence.open(simulate(settings, tmp_path / "run"))
    assert (run.latest.round, run.latest.contributions) == (1, [])
    assert not torch.equal(run.weights(1)["head.weight"], run.weights(0)["head.weight"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"privacy": {"delta": 1e-5}}, "give epsilon"),
        ({"aggregation": {"weights": "examples"}}, "outweigh the noise"),
        ({"aggregation": {"update_clip": "off"}}, "unbounded"),
        ({"aggregation": {"rule": "rfa"}}, "what the others count for"),
        ({"clients": {"per_round": 2}}, "sampling_rate"),
        ({"clients": {"evaluate": True}}, "without noise"),
        ({"model": {"name": "digits-cnn"}}, "bn1 keeps running statistics"),
        ({"privacy": {"epsilon": 0.1, "noise_multiplier": 1}}, "one round costs"),
    ],
)
def test_a_set_up_that_would_break_the_promise_is_refused_before_it_starts(tmp_path, changes, reason):
    with pytest.raises(InputError, match=reason):
        simulate(tiny(**{"privacy": {"epsilon": 1}} | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("epsilon", "shown"), [(0.99997, "1"), (1.0, "1"), (1.001, "1.01"), (0.1, "0.1")])
def test_a_shown_epsilon_is_never_below_the_true_one(epsilon, shown):
    assert rounded_up(epsilon) == shown
