import json

import pytest
import torch
from federations import federate
from runs import small_settings

from fedwitness_benchmarks.scenarios.escape import price
from fedwitness_benchmarks.washes import WASHES, Kit


def test_the_scenario_prices_washes_and_tricks(cli, tmp_path):
    outcome = cli("bench", "escape", "--size", "smoke", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    escape, tricks, accuracy, traces = (
        json.loads((tmp_path / "escape" / "smoke" / f"{name}.json").read_text())["rows"]
        for name in ("escape", "tricks", "accuracy", "traces")
    )
    prices = {row["wash"]: row["mlp-3"] for row in escape}
    assert prices["pruned"] == "none" != prices["distilled"]
    assert len(tricks) == 5 and len(accuracy) == 1
    assert traces[0]["traces"] >= 7 and traces[0]["innocents accused"] == 0


def test_the_price_is_that_of_the_best_model_that_was_tried_and_not_traced():
    trials = [
        {"accuracy": 79.0, "accused": ["client-0"]},
        {"accuracy": 75.0, "accused": []},
        {"accuracy": 77.0, "accused": ["client-1"]},
        {"accuracy": 60.0},
    ]
    assert price({"copy": 80.0, "trials": trials}) == 3
    assert price({"copy": 80.0, "trials": trials}, honest=82.0) == 5
    assert price({"copy": 80.0, "trials": trials[::3]}) == "none"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    held = federate(small_settings(rounds=3), tmp_path_factory.mktemp("escape") / "run")
    return Kit(held.leaker(), held.globals[0], [held.sent["client-0", n] for n in (1, 2, 3)], steps=2)


@pytest.mark.parametrize("wash", WASHES, ids=lambda wash: wash.label)
def test_a_harsher_strength_moves_the_copy_further(kit, wash):
    def distance(strength):
        state = wash.make(kit, strength)
        return torch.cat([(state[name] - kit.copy[name]).flatten() for name in kit.sight]).norm()

    assert 0 < distance(wash.strengths[0]) < distance(wash.strengths[-1])
