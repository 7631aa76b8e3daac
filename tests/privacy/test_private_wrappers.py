"""[privacy] and TopAgg around someone else's Flower strategy, on both APIs."""

import pytest
import torch
from server import wrapped
from torch import nn

from fedwitness.errors import InputError
from fedwitness.privacy import ballots

BOTH_APIS = pytest.mark.parametrize("api", ["message", "classic"])
UNMARKED = {"clients": {"count": wrapped.CLIENTS}, "watermark": {"enabled": False}}
PRIVATE = UNMARKED | {"rounds": 2, "privacy": {"epsilon": 1}}


@pytest.fixture(autouse=True)
def without_batchnorm(monkeypatch):
    monkeypatch.setattr(wrapped, "Net", lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 3)))


@BOTH_APIS
def test_nobody_is_asked_to_train_once_the_budget_is_gone(api, tmp_path):
    run = wrapped.federate(api, tmp_path, rounds=4, settings=PRIVATE)
    assert [checkpoint.rule for checkpoint in run.rounds] == ["private-mean"] * 2
    assert 0.999 < run.rounds[-1].facts["epsilon"] <= 1
    assert len(run.deliveries) == 2 * wrapped.CLIENTS


@BOTH_APIS
def test_a_strategy_with_its_own_aggregation_is_refused_before_any_copy(api, tmp_path):
    with pytest.raises(InputError, match="FedMedian aggregates in its own way"):
        wrapped.federate(api, tmp_path, strategy="FedMedian", settings=PRIVATE)
    assert not wrapped.Evidence.open(tmp_path).copies


@pytest.mark.parametrize(
    ("api", "on_the_client"), [("message", True), ("message", False), ("classic", False)]
)
def test_ballots_and_whole_replies_give_the_same_step(api, on_the_client, tmp_path):
    def train(client, state):
        update = {"1.weight": torch.zeros(3, 36), "1.bias": torch.tensor([0.5, -0.25, 0.125])}
        if on_the_client:
            return ballots.fill_in(update, 2, 1e-5), 10
        return {name: state[name] + update[name] for name in state}, 10

    settings = UNMARKED | {
        "aggregation": {"rule": "topagg"} | wrapped.EXACT,
        "topagg": {"top_k": 2, "step": 1},
    }
    run = wrapped.federate(api, tmp_path, train, rounds=1, settings=settings)
    assert (run.final["1.bias"] - run.first["1.bias"]).tolist() == pytest.approx([1, -1, 0])
    assert (run.rounds[0].facts["upload_bytes_saved"] > 0) == on_the_client
    assert api == "classic" or run.deliveries[0].config[ballots.TOP_K] == 2
