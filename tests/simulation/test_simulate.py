import json

import pytest
import torch
from runs import small_settings

from fedwitness.client.site import Site
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Drop
from fedwitness.evidence.reading import Evidence
from fedwitness.settings import Settings
from fedwitness.simulation.simulate import simulate

CHANCE = 0.1


def plain(**changes):
    """No marks and no noise, so that the seed fixes everything."""
    tables = {"watermark": {"enabled": False}, "aggregation": {"noise": "off"}, "data": {"train_limit": 160}}
    return small_settings(**tables | changes)


def final(run):
    evidence = Evidence.open(run)
    return evidence.weights(evidence.latest.model)


def test_a_marked_run_learns_and_reports_each_round(shared_run):
    lines = [json.loads(line) for line in (shared_run / "metrics.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == [1, 2, 3]
    assert lines[-1]["accuracy"] > 2 * CHANCE and all(line["seconds"] > 0 for line in lines)


def test_a_run_interrupted_mid_round_resumes_to_the_same_model(tmp_path, monkeypatch):
    settings, train = plain(clients={"per_round": 3}), Site.train

    def interrupted(site, state, server_round):
        if server_round == 2:
            raise KeyboardInterrupt
        return train(site, state, server_round)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Site, "train", interrupted)
        simulate(settings, tmp_path / "resumed")
    assert len(Evidence.open(tmp_path / "resumed").copies) == 4  # the one in flight is on record
    with pytest.raises(InputError, match="already holds a run"):
        simulate(settings, tmp_path / "resumed")
    resumed = simulate(settings, tmp_path / "resumed", resume=True)

    torch.testing.assert_close(final(resumed), final(simulate(settings, tmp_path / "whole")))
    rounds = Evidence.open(resumed).checkpoints[1:]
    assert [(each.round, len(each.contributions)) for each in rounds] == [(1, 3), (2, 3), (3, 3)]
    assert len({frozenset(c.client for c in each.contributions) for each in rounds}) > 1


def test_one_client_raising_does_not_stop_the_others(tmp_path, monkeypatch):
    train = Site.train
    monkeypatch.setattr(Site, "train", lambda s, *rest: 1 / 0 if s.name == "client-1" else train(s, *rest))
    evidence = Evidence.open(simulate(plain(rounds=2), tmp_path))

    assert [(drop.client, drop.round) for drop in evidence.of_kind(Drop)] == [
        ("client-1", 1),
        ("client-1", 2),
    ]
    assert len(evidence.latest.contributions) == 3


def test_a_round_in_which_everyone_fails_stops_the_run_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "train", lambda *_: 1 / 0)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        simulate(plain(), tmp_path)


def test_a_simulation_needs_data(tmp_path):
    with pytest.raises(InputError, match=r"needs a \[data\] table"):
        simulate(Settings(), tmp_path)
