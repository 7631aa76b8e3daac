"""Every proved certificate is attacked. It must hold, and must break once its claim is inflated."""

import pytest
from certify.runs.convex import GROUPED, convex_settings

from fedwitness.certify.request import Sampling, Threat
from fedwitness_benchmarks.twins import Trial, twins_for

SMALL_STEPS = {"rounds": 8, "training": {"steps": 4}}
TRIGGERED = {"rounds": 4, "data": {"size": 10}, "training": {"lr": 0.03}}
DEFAULTS = {"weights": "examples", "update_clip": "auto"}
UNEQUAL = {"data": {"partition": "dirichlet", "alpha": 5.0}, "aggregation": DEFAULTS}
FAINT = {"trigger": "faint", "poison_ratio": 0.05, "round": 4}


def twins(folder, kind, changes, threat, **more):
    return twins_for(
        Trial(convex_settings(**changes), kind, Threat(**threat), Sampling(samples=10), **more), folder
    )


@pytest.mark.parametrize(
    ("kind", "changes", "threat", "inflation"),
    [
        ("coupling", SMALL_STEPS, {"round": 6, "radius": 0.3}, 128),
        ("coupling", SMALL_STEPS, {"round": 8, "scale": 1.5}, 64),
        ("clipped-update", {"rounds": 6, "aggregation": {"update_clip": 0.1}}, {}, 8),
        ("disjoint-groups", GROUPED | {"aggregation": {"update_clip": "off"}}, {"attackers": 2}, 2),
        ("run-off", GROUPED | {"aggregation": {"update_clip": "off"}}, {"attackers": 2}, 2),
    ],
)
def test_a_certificate_holds_and_an_inflated_one_does_not(tmp_path, kind, changes, threat, inflation):
    pair = twins(tmp_path, kind, changes, threat)
    outcome = pair.attack()
    assert outcome.certified > 10
    assert outcome.changed == outcome.allowed == 0
    assert pair.attack(inflation).changed > 0


@pytest.mark.parametrize(
    ("kind", "changes", "threat", "least"),
    [
        # A weak attack on record must not hide the scale of the one that is asked about.
        ("coupling", TRIGGERED | {"attack": FAINT}, {"scale": 8}, 0.1),
        ("coupling", TRIGGERED | {"attack": FAINT | {"scale": 4, "clients": [3]}}, {"attackers": 1}, 0.1),
        ("coupling", UNEQUAL | {"rounds": 3}, {"poison_ratio": 0.05, "label_flips": False}, 0.001),
        ("clipped-update", UNEQUAL | {"clients": {"count": 8}}, {}, 0.3),
        ("clipped-update", TRIGGERED | {"attack": FAINT | {"scale": 1000}}, {}, 0.5),
    ],
)
def test_no_attack_moves_the_weights_as_far_as_the_bound(tmp_path, kind, changes, threat, least):
    # Inflated, so that there is always an example to aim at. The bound on the shift is not.
    assert least < twins(tmp_path, kind, changes, threat).attack(1000).shift_used < 1


def test_a_certified_copy_answers_as_its_twins_copy_does(tmp_path):
    pair = twins(tmp_path, "coupling", SMALL_STEPS, {"round": 8}, holder="client-1")
    outcome = pair.attack()
    assert outcome.certified > 10
    assert outcome.changed == 0


def test_a_smoothed_network_holds_and_an_inflated_one_does_not(tmp_path):
    (tmp_path / "mlp.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))"
    )
    settings = convex_settings(
        rounds=8,
        model={"name": None, "factory": "mlp:make", "folder": tmp_path},
        watermark={"enabled": False},
        aggregation={"update_clip": 0.05, "noise": "off"},
    )
    pair = twins_for(Trial(settings, "clipped-update", Threat(), Sampling(sigma=0.012, alpha=1e-6)), tmp_path)
    outcome = pair.attack()
    assert outcome.certified > 10
    assert outcome.changed == 0
    # Each attack aims at one example, which the unseeded votes may leave at an abstention.
    assert any(pair.attack(inflation).changed for inflation in (8, 16, 32, 64, 128, 256))
