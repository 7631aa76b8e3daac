"""Aggregation rules, and what one hostile client can do under each."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from fedwitness.errors import InputError
from fedwitness.server.opening import open_run
from fedwitness.server.rules.base import Update
from fedwitness.server.rules.buffers import BufferVotes
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import parse_settings
from fedwitness.tensors import norm

ROBUST = ["rfa", "median", "trimmed-mean", "krum"]
UNBOUNDED = {"update_clip": "off", "model_clip": "off", "noise": "off"}
PARAMETERS = ["0.weight", "0.bias", "1.weight", "1.bias", "3.weight", "3.bias"]


def one_round(folder, changes, examples=None, **aggregation):
    """Each client adds its change to the marked copy that it is sent. Gives the step and the ledger entry."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    issuer = open_run(folder, parse_settings({"device": "cpu", "aggregation": aggregation}), model, (20,), 3)
    with issuer.run:
        before, round = issuer.reference, TrainingRound(issuer, 1, rule_for(issuer))
        for at, change in enumerate(changes):
            sent = round.copy_for(f"c{at}")
            reply = {name: value + change.get(name, 0) for name, value in sent.items()}
            round.accept(f"c{at}", reply, examples[at] if examples else 100)
        after = round.finish(lambda _: None)
        return {name: after[name] - before[name] for name in before}, issuer.run.latest


def honest(count):
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "0.weight": 0.01 + 0.003 * torch.randn(16, 20, generator=generator),
            "1.running_mean": torch.rand(16, generator=generator),
            "1.running_var": torch.rand(16, generator=generator),
            "1.num_batches_tracked": 5 + at,
        }
        for at in range(count)
    ]


def krum(values):
    distances = np.sort(((values[:, None] - values) ** 2).sum((2, 3)))
    return values[distances[:, 1 : len(values) - 2].sum(1).argmin()]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("fedavg", lambda values: values.mean(0)),
        ("median", lambda values: np.median(values, axis=0)),
        ("trimmed-mean", lambda values: stats.trim_mean(values, 0.2)),
        ("krum", krum),
    ],
)
def test_rule_matches_its_definition_and_leaves_no_mark(tmp_path, rule, expected):
    changes = honest(6)
    step, entry = one_round(tmp_path, changes, rule=rule, **UNBOUNDED)
    values = np.stack([change["0.weight"] for change in changes])
    np.testing.assert_allclose(step["0.weight"], expected(values), atol=1e-6)
    assert step["3.weight"].abs().max() < 1e-6
    assert entry.rule == rule


@pytest.mark.parametrize("rule", ROBUST)
def test_robust_rule_ignores_a_huge_update_with_a_huge_example_count(tmp_path, rule):
    changes = [{"0.weight": 1e30}, *honest(5)]
    step, _ = one_round(tmp_path, changes, [10**7, *[100] * 5], rule=rule, **UNBOUNDED)
    assert (step["0.weight"] - 0.01).abs().max() < 0.015


def test_rfa_records_the_shares_that_make_its_step(tmp_path):
    changes = [{"0.weight": torch.ones(16, 20)}, *honest(4)]
    step, entry = one_round(tmp_path, changes, rule="rfa", **UNBOUNDED)
    shares = [contribution.weight for contribution in entry.contributions]
    mixed = sum(share * change["0.weight"] for share, change in zip(shares, changes, strict=True))
    torch.testing.assert_close(step["0.weight"], mixed, atol=1e-6, rtol=0)
    assert sum(shares) == pytest.approx(1)
    assert shares[0] < 0.01


@pytest.mark.parametrize(("weights", "share"), [("examples", 100 / 103), ("equal", 1 / 4)])
def test_a_liar_moves_fedavg_by_its_share_of_the_clip(tmp_path, weights, share):
    bounds = UNBOUNDED | {"update_clip": 2.0, "weights": weights}
    step, _ = one_round(tmp_path, [{"0.weight": 1e30}, {}, {}, {}], [10**7, 100, 100, 100], **bounds)
    assert norm(step[name] for name in PARAMETERS) == pytest.approx(2 * share, rel=1e-4)


@pytest.mark.parametrize("rule", ["fedavg", *ROBUST])
def test_hostile_statistics_stay_within_the_honest_range(tmp_path, rule):
    hostile = {"1.running_mean": -1e30, "1.running_var": 1e30, "1.num_batches_tracked": 2**60}
    changes = honest(2)
    step, _ = one_round(tmp_path, [hostile, *changes], [10**7, 100, 100], rule=rule, noise="off")
    for name in hostile:
        values = torch.stack([torch.as_tensor(change[name]) for change in changes])
        assert (step[name] >= values.min(0).values - 1e-6).all()
        assert (step[name] <= values.max(0).values + 1e-6).all()


def test_without_an_update_clip_fedavg_averages_statistics_as_flower_does(tmp_path):
    changes = honest(2)
    step, _ = one_round(tmp_path, changes, [300, 100], **UNBOUNDED)
    expected = 0.75 * changes[0]["1.running_mean"] + 0.25 * changes[1]["1.running_mean"]
    torch.testing.assert_close(step["1.running_mean"], expected)


def test_one_of_two_clients_can_only_hold_a_statistic_back():
    hostile, fair = torch.tensor([1e30, -1e30, 1e30, -1e30]), torch.tensor([2.0, 2.0, -2.0, -2.0])
    for combine in ("median", "clipped mean"):
        assert voted([{"mean": hostile}, {"mean": fair}], combine)["mean"].tolist() == [2, 0, 0, -2]


@pytest.mark.parametrize("shapes", [{}, {"count": (), "mean": (5,), "none": (0,), "table": (2, 3)}])
def test_buffers_of_any_shape_take_their_median(shapes):
    torch.manual_seed(0)
    changes = [{name: torch.randn(shape).double() for name, shape in shapes.items()} for _ in range(7)]
    expected = {name: torch.stack([change[name] for change in changes]).median(0).values for name in shapes}
    torch.testing.assert_close(voted(changes, "median"), expected, rtol=0, atol=0)
    assert {name: change.shape for name, change in voted(changes, "clipped mean").items()} == shapes


def voted(changes, combine):
    buffers = BufferVotes(combine)
    for at, change in enumerate(changes):
        buffers.add(Update(f"c{at}", 1, 1, {}, change))
    return buffers.result()


def clipped_mean(rows):
    return voted([{"var": row} for row in rows], "clipped mean")["var"]


def test_statistics_of_clients_with_unlike_data_are_averaged_as_flower_does():
    torch.manual_seed(0)
    domains = torch.randn(3, 200).double().repeat(2, 1)
    torch.testing.assert_close(clipped_mean(domains), domains.mean(0))


@given(
    seed=st.integers(0, 10**6),
    fair=st.integers(2, 9),
    hostile=st.integers(1, 8),
    size=st.sampled_from([0, 0.1, 3, 1e30, 1.7e308]),
)
def test_a_minority_moves_statistics_by_its_share_of_the_honest_spread(seed, fair, hostile, size):
    torch.manual_seed(seed)
    hostile = min(hostile, fair - 1)
    honest_rows = 1 + torch.rand(fair, 6).double()
    lies = size * (torch.rand(hostile, 6) < 0.3).double()  # a variance is never negative
    result = clipped_mean(torch.cat([lies, honest_rows]))
    low, high = honest_rows.aminmax(dim=0)
    outside = (result - result.clamp(low, high)).norm()
    assert outside <= (hostile > 1) * hostile / (fair + hostile) * 3 * (high - low).norm() + 1e-12
    assert (result >= low / 2).all()


def test_robust_rules_weigh_clients_equally_unless_told_otherwise():
    def weights(**table):
        return parse_settings({"aggregation": table}).aggregation.weights

    assert (weights(), weights(rule="rfa"), weights(rule="rfa", weights="examples")) == (
        "examples",
        "equal",
        "examples",
    )
    with pytest.raises(InputError, match=r"aggregation\.trim"):
        weights(rule="trimmed-mean", trim=0.5)
