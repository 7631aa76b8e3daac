"""The default bounds follow honest updates, and claims of examples count only as far as they are believed."""

import gc
import json

import pytest
import torch
from torch import nn

from fedwitness.defences.notices import run_notices
from fedwitness.defences.recorded_rules import (
    bounds_of,
)
from fedwitness.errors import InputError
from fedwitness.server import backlog
from fedwitness.server.opening import open_run
from fedwitness.server.rounds import Round
from fedwitness.server.rules.mean import Mean
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.tensors import norm

MOST = 10**7
WIDTH = 37  # no other tensor in the process has this shape


@pytest.fixture
def start(tmp_path):
    opened = []

    def start(resume=False, tables=None, **aggregation):
        torch.manual_seed(0)
        settings = {"device": "cpu", "watermark": {"enabled": False}, "aggregation": aggregation}
        model = nn.Linear(WIDTH, 3)
        opened.append(
            open_run(tmp_path / "run", parse_settings(settings | (tables or {})), model, (WIDTH,), 3, resume)
        )
        return opened[-1]

    yield start
    for issuer in opened:
        issuer.run.close()


def play(issuer, lengths, claims=None, rule=None, before_finish=lambda: None):
    """Each client moves the first bias by its length; None sits out. Gives the entry and that bias's step."""
    before = issuer.reference["bias"][0]
    round = TrainingRound(issuer, issuer.run.latest.round + 1, rule or rule_for(issuer))
    for at, length in enumerate(lengths):
        if length is not None:
            reply = {name: tensor.clone() for name, tensor in round.copy_for(f"c{at}").items()}
            reply["bias"][0] += length
            round.accept(f"c{at}", reply, claims[at] if claims else 100)
    before_finish()
    after = round.finish(lambda _: None)
    return issuer.run.latest, float(after["bias"][0] - before)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_honest_updates_of_any_size_and_growth_pass_whole(start, unit, caplog):
    issuer = start()
    for size in (unit, 30 * unit, unit):
        entry, step = play(issuer, [size, 2 * size, 3 * size])
        assert step == pytest.approx(2 * size, rel=5e-3)
        assert entry.typical_norm == pytest.approx(2 * size, rel=1e-3) and entry.noise > 0
    assert not caplog.records and not run_notices(issuer.run)


@pytest.mark.parametrize("lengths", [[1e30, 1e30, 1, 1, 1], [1, 1, 1, 1e30, 1e30], [1e30, 1]])
def test_a_minority_inflates_no_bound_in_any_round(start, lengths):
    issuer = start()
    for number in (1, 2, 3):
        entry, step = play(issuer, lengths)
        assert entry.update_clip == pytest.approx(3) and step < 2.01
        assert entry.model_clip == pytest.approx(bounds_of(issuer.run).rho(number) + number)
        assert entry.noise <= 0.005 / 114**0.5


def test_a_round_to_themselves_does_not_let_a_few_set_the_clip(start):
    issuer = start(noise="off")
    play(issuer, [1, 1, 1, 1, 1])
    for _ in range(2):
        entry, step = play(issuer, [1e9, 1e9])
        assert (entry.update_clip, step) == pytest.approx((3, 3), rel=1e-4)


def test_the_clip_falls_a_round_late_and_the_noise_stays_over_a_resume(start):
    issuer = start()
    first, _ = play(issuer, [1.5] * 3)
    issuer.run.close()
    issuer = start(resume=True)
    second, third = (play(issuer, [0.1] * 3)[0] for _ in range(2))
    assert (second.update_clip, third.update_clip) == pytest.approx((4.5, 0.3), rel=1e-4)
    assert first.noise == second.noise == third.noise == pytest.approx(0.005 / 114**0.5)


def test_larger_weights_from_the_caller_are_not_clipped(start):
    issuer = start(noise="off")
    issuer.run.commit({name: 1000 * t for name, t in issuer.reference.items()}, round=0, rule="external")
    given = norm(issuer.reference.values())
    for _ in range(2):
        play(issuer, [0.1] * 3)
    assert norm(issuer.reference.values()) == pytest.approx(given, rel=1e-3)


def test_a_private_runs_bounds_ignore_the_updates(start):
    auto = dict.fromkeys(["update_clip", "model_clip", "noise"], "auto")
    issuer = start(tables={"privacy": {"noise_multiplier": 1}, "clients": {"count": 3}}, **auto)
    entry, bounds = play(issuer, [100] * 3)[0], bounds_of(issuer.run)
    assert (entry.update_clip, entry.model_clip, entry.noise) == (2, bounds.rho(1), bounds.noise)
    assert entry.typical_norm is None


def test_waiting_updates_are_not_held_in_memory(start, monkeypatch):
    monkeypatch.setattr(backlog, "IN_MEMORY_BYTES", 1)

    def few_are_alive():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        assert sum(each.shape == (3, WIDTH) and not each.is_meta for each in tensors) < 10

    gc.collect()
    issuer = start(noise="off")
    _, step = play(issuer, [1, 2] * 20, list(range(1, 41)), before_finish=few_are_alive)
    assert step == pytest.approx((400 + 2 * 420) / 820)


def test_a_bound_that_binds_is_said_once_in_the_log_and_stays_in_status(start, caplog, cli):
    issuer = start(update_clip=0.5, model_clip=1)
    for _ in range(3):
        play(issuer, [1, 1, 0.1])
    assert caplog.text.count("shrank 2 of 3 updates") == caplog.text.count("shrank the model") == 1
    assert (
        "Round 3 (and 2 earlier): the update clip of 0.5 shrank 2 of 3"
        in cli("status", issuer.run.folder).out
    )
    report = json.loads(cli("status", issuer.run.folder, "--json").out)
    assert len(report["warnings"]) == 2 and report["history"][0]["update_clip"] == 0.5


@pytest.mark.parametrize(
    ("claims", "settings", "shares"),
    [
        ([100, 200, 300], {}, [1 / 6, 2 / 6, 3 / 6]),
        ([3600, 200, 200], {}, [0.9, 0.05, 0.05]),
        ([MOST, 100, 100], {}, [100 / 102, 1 / 102, 1 / 102]),
        ([MOST, 100, 100], {"liars": 2}, [1 / 2, 1 / 4, 1 / 4]),
        ([100, 100, MOST], {"liars": 2}, [1 / 4, 1 / 4, 1 / 2]),
        ([100, MOST, 100, 100, MOST], {"liars": 2}, [1 / 6, 1 / 4, 1 / 6, 1 / 6, 1 / 4]),
        ([998, 1, 1], {"liars": 0}, [0.998, 0.001, 0.001]),
        ([800, MOST, 100], {"sizes": {"c0": 800, "c1": 100, "c2": 100}}, [0.8, 0.1, 0.1]),
    ],
)
def test_shares(start, claims, settings, shares):
    lengths = [1 + at / 4 for at in range(len(claims))]
    entry, step = play(start(noise="off", **settings), lengths, claims)
    assert [part.weight for part in entry.contributions] == pytest.approx(shares)
    assert [part.examples for part in entry.contributions] == claims
    assert step == pytest.approx(sum(a * b for a, b in zip(shares, lengths, strict=True)))


def test_other_rules_get_the_cut_weights_too(start):
    issuer = start(rule="rfa", weights="examples", liars=2)
    assert play(issuer, [-1, 1, 1, 1.1], [MOST, 100, 100, 100])[0].contributions[0].weight < 0.9

    entry, _ = play(issuer, [1, 1, 1], [MOST, 100, 50], Mean())
    assert [part.counted for part in entry.contributions] == [150, 100, 50]


def test_a_cut_claim_and_a_misspelt_size_are_said(start, caplog, cli, tmp_path):
    issuer = start(sizes={"c0": 100, "c-1": 100})
    play(issuer, [1, 1, 1], [100, 100, MOST])
    cli("report", issuer.run.folder, "--out", tmp_path / "page.html")
    for text in (caplog.text, cli("status", issuer.run.folder).out, (tmp_path / "page.html").read_text()):
        assert "c2 claimed 10,000,000 examples, and counts for 10,000" in text
        assert "c1 is not in aggregation.sizes" in text
    with pytest.raises(InputError, match="sizes has no effect"):
        parse_settings({"aggregation": {"rule": "rfa", "sizes": {"c0": 1}}})


def test_no_claim_owns_the_metrics(start, caplog):
    round = Round(start(sizes={"a": 900, "b": 50, "c": 50}), 1, "evaluate")
    assert round.metric_weights({"a": 20, "b": 10, "c": 10}) == {"a": 20, "b": 10, "c": 10}
    assert not caplog.records
    assert round.metric_weights({"a": 10, "b": 10, "new": MOST}) == {"a": 10, "b": 10, "new": 1000}
    assert round.metric_weights({"a": 90, "b": MOST, "c": 5}) == {"a": 900, "b": 50, "c": 50}
    assert "new claimed 10,000,000 examples, and counts for 1,000" in caplog.text
