"""Every proved certificate is attacked. It must hold, and must break once its claim is inflated."""

import pytest
from certificates.convex import GROUPED, convex_settings

from fedwitness.bench.twins import Twins
from fedwitness.certificates.certification import certify_run
from fedwitness.certificates.request import Sampling, Threat
from fedwitness.evidence.reading import Evidence
from fedwitness.tensors import norm

QUIET = {"noise": "off"}
SMALL_STEPS = {"rounds": 8, "training": {"steps": 4}, "aggregation": QUIET}


@pytest.mark.parametrize(
    ("kind", "changes", "threat", "inflation"),
    [
        ("coupling", SMALL_STEPS, {"round": 6, "radius": 0.3}, 128),
        ("coupling", SMALL_STEPS, {"round": 8, "scale": 1.5}, 64),
        ("clipped-update", {"rounds": 6, "aggregation": {"update_clip": 0.1}}, {}, 8),
        (
            "disjoint-groups",
            GROUPED | {"aggregation": {"update_clip": "off"}},
            {"attackers": 2},
            2,
        ),
    ],
)
def test_a_certificate_holds_and_an_inflated_one_does_not(tmp_path, kind, changes, threat, inflation):
    twins = Twins(convex_settings(**changes), kind, Threat(**threat), tmp_path, Sampling(samples=10))
    outcome = twins.attack()
    assert outcome.certified > 10
    assert outcome.changed == outcome.allowed == 0
    assert twins.attack(inflation).changed > 0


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
    twins = Twins(settings, "clipped-update", Threat(), tmp_path, Sampling(sigma=0.012, alpha=1e-6))
    outcome = twins.attack()
    assert outcome.certified > 10
    assert outcome.changed == 0
    # Each attack aims at one example, which the unseeded votes may leave at an abstention.
    assert any(twins.attack(inflation).changed for inflation in (8, 16, 32, 64, 128, 256))


@pytest.mark.parametrize("scale", [1, 10])
def test_a_recorded_backdoor_moves_the_weights_by_less_than_the_bound(train, scale):
    same = {
        "rounds": 3,
        "data": {"size": 10},
        "training": {"lr": 0.03},
        "watermark": {"enabled": False},
        "aggregation": QUIET,
    }
    attacked = train(**same, attack={"poison_ratio": 0.2, "round": 2, "scale": scale})
    first, second = (Evidence.open(run).weights(3) for run in (attacked, train(**same)))
    bound = certify_run(attacked, sampling=Sampling(samples=10))["coupling"].facts["shift"]
    assert bound / 30 < norm(first[name] - second[name] for name in first) < bound
