import json

import pytest
import torch
from runs import small_settings

from fedwitness.client.site import Site
from fedwitness.data import load_dataset
from fedwitness.data.backdoor_triggers import make_trigger
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.models import build_model
from fedwitness.settings.attack import AttackSettings
from fedwitness.simulation.backdoor import BackdoorSite
from fedwitness.simulation.simulate import simulate
from fedwitness.tensors import state_of


def lit(trigger, shape):
    return {tuple(place[-2:]) for place in trigger(torch.zeros(1, *shape)).nonzero().tolist()}


def test_faint_trigger_is_crfls():
    trigger = make_trigger(AttackSettings(trigger="faint"), (1, 28, 28))
    assert lit(trigger, (1, 28, 28)) == {(23, 25), (24, 24), (25, 23), (25, 25)}
    assert float(trigger(torch.full((1, 1, 28, 28), 0.5)).max()) == pytest.approx(0.55)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (90,)])
def test_faint_trigger_has_the_norm_asked_for(shape):
    trigger = make_trigger(AttackSettings(trigger="faint", trigger_norm=0.3), shape)
    assert trigger(torch.zeros(2, *shape)).flatten(1).norm(dim=1).tolist() == pytest.approx([0.3, 0.3])


@pytest.mark.parametrize(
    ("shape", "starts", "length"),
    [((1, 28, 28), [(0, 0), (0, 6), (3, 0), (3, 6)], 4), ((3, 32, 32), [(0, 0), (0, 9), (4, 0), (4, 9)], 6)],
)
def test_four_attackers_get_one_of_dbas_bars_each(shape, starts, length):
    trigger = make_trigger(AttackSettings(kind="dba"), shape)
    bars = [{(row, column + at) for at in range(length)} for row, column in starts]
    assert [lit(trigger.part(at, 4), shape) for at in range(4)] == bars
    assert lit(trigger, shape) == set().union(*bars)


def test_schedule():
    def rounds(client, **table):
        attack = AttackSettings(kind="dba", round=3, interval=2, **table)
        return [number for number in range(1, 12) if attack.strikes(client, number)]

    assert [rounds(client) for client in range(5)] == [[3], [5], [7], [9], []]
    assert rounds(3, shots="multi") == [9, 10, 11]
    assert rounds(2, shots="multi", last_round=9) == [7, 8, 9]


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        ({"clients": [4]}, "from 0 to 3"),
        ({"clients": [1, 1]}, "twice"),
        ({"kind": "dba", "clients": [1]}, "at least two"),
        ({"kind": "dba", "interval": 1}, "round 4"),
        ({"poison_ratio": 0.01}, "less than one example"),
        ({"last_round": 2}, "multi"),
        ({"shots": "multi", "round": 3, "last_round": 2}, "before"),
        ({"target": 10}, "from 0 to 9"),
    ],
)
def test_an_attack_that_cannot_happen_is_refused(tmp_path, attack, cause):
    with pytest.raises(InputError, match=cause):
        simulate(small_settings(attack=attack), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_site_scales_its_update_in_its_round_and_is_honest_otherwise():
    settings = small_settings(data={"train_limit": 64})
    data = load_dataset(settings.data)
    model = build_model(settings.model, data.input_shape, data.classes)
    start, usual = state_of(model), ("client-0", model, data, settings.training)
    hostile = BackdoorSite(*usual, attack=AttackSettings(round=2, scale=10, poison_ratio=0), index=0)
    for number, scale in [(1, 1), (2, 10)]:
        honest, sent = Site(*usual).train(start, number), hostile.train(start, number)
        for name in start:
            torch.testing.assert_close(sent[name] - start[name], scale * (honest[name] - start[name]))


def test_a_scaled_shot_plants_the_backdoor_unless_rfa_aggregates(tmp_path):
    def success(rule):
        settings = small_settings(
            clients={"count": 6, "per_round": 5},
            data={"size": 16, "train_limit": 1800},
            training={"lr": 0.02},
            watermark={"enabled": False},
            aggregation={"rule": rule, "update_clip": "off", "model_clip": "off", "noise": "off"},
            attack={"clients": [5], "round": 3, "scale": 5, "epochs": 4, "target": 1},
        )
        run = simulate(settings, tmp_path / rule)
        assert "client-5" in [each.client for each in Evidence.open(run).latest.contributions]
        return [
            json.loads(line)["attack_success"] for line in (run / "metrics.jsonl").read_text().splitlines()
        ]

    plain, defended = success("fedavg"), success("rfa")
    assert plain[1] < 0.3 < 0.8 < plain[2]
    assert defended[2] < 0.3
