"""Sensitivity on neighbouring federations, through the server's own round, and TopAgg's ballots."""

import math
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import small_settings
from torch import nn

from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.privacy import ballots
from fedwitness.privacy.topagg import tally
from fedwitness.server.opening import open_run
from fedwitness.server.rules.mean import Mean
from fedwitness.server.rules.table import rule_for
from fedwitness.server.screening import BadReply
from fedwitness.server.training_round import TrainingRound
from fedwitness.simulation.simulate import simulate
from fedwitness.tensors import norm

CLIP, CLIENTS, WEIGHTS = 0.25, 4, 50 * 40 + 40
PRIVATE = {"privacy": {"noise_multiplier": 3}, "aggregation": {"update_clip": CLIP}}


@pytest.fixture
def opened(tmp_path):
    numbers = count()

    @contextmanager
    def open_one(dtype=torch.float32, **changes):
        model = nn.Sequential(nn.Linear(50, 40)).to(dtype)
        nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
        model.register_buffer("scale", torch.ones(3))
        settings = small_settings(watermark={"enabled": False}, **changes)
        issuer = open_run(tmp_path / str(next(numbers)), settings, model, (50,), 40)
        with issuer.run:
            yield issuer

    return open_one


def one_round(issuer, sizes):
    """Client i adds seeded noise of `sizes[i]` to every tensor, and claims ever more examples."""
    round = TrainingRound(issuer, 1, rule_for(issuer))
    for index, size in enumerate(sizes):
        generator, client = torch.Generator().manual_seed(index), f"client-{index}"
        sent = round.copy_for(client)
        reply = {name: t + size * torch.randn(t.shape, generator=generator).to(t) for name, t in sent.items()}
        try:
            round.accept(client, reply, 100**index)
        except BadReply as reason:
            round.drop(client, str(reason))
    return round.finish(lambda state: None, last=True)


@pytest.fixture
def sigmas(monkeypatch):
    """Takes the noise away, and lists how large it would have been."""
    asked = []

    def silent(shape, sigma):
        asked.append(sigma)
        return torch.zeros(shape, dtype=torch.int64)

    for module in ("private", "topagg"):
        monkeypatch.setattr(f"fedwitness.server.rules.{module}.rounded_noise", silent)
    return asked


@pytest.mark.parametrize(("size", "reach"), [(1e-4, 0.018), (1.0, 1), (1e30, 1), (math.nan, 0)])
def test_one_more_client_moves_the_model_by_at_most_its_share_of_the_clip(opened, sigmas, size, reach):
    with opened(**PRIVATE) as first, opened(**PRIVATE) as second:
        without, with_it = one_round(first, [1.0, 0.001, 5.0]), one_round(second, [1.0, 0.001, 5.0, size])
    moved = norm(with_it[name] - without[name] for name in without)
    assert moved <= CLIP / CLIENTS
    assert moved == pytest.approx(reach * CLIP / CLIENTS, rel=0.05)
    assert with_it["scale"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("replies", [0, 1, 4])
def test_dropouts_leave_the_noise_as_it_is(opened, replies):
    with opened(**PRIVATE) as issuer:
        assert one_round(issuer, [0.0] * replies)["0.weight"].std() == pytest.approx(
            3 * CLIP / CLIENTS, rel=0.1
        )


def test_topagg_noise_is_the_multiplier_times_what_one_client_moves(opened, sigmas):
    changes = PRIVATE | {
        "aggregation": {"rule": "topagg"},
        "topagg": {"top_k": 49, "step": 1, "threshold": 0},
    }
    with opened(**changes) as issuer:
        moved = one_round(issuer, [1e20])
    assert norm([moved["0.weight"], moved["0.bias"]]) == pytest.approx(7)
    assert sigmas == [3 * 7]


def test_a_rule_that_is_not_accounted_for_gets_no_round(opened):
    with opened(**PRIVATE) as issuer, pytest.raises(InputError, match="cannot account"):
        TrainingRound(issuer, 1, Mean())


def test_the_rule_itself_will_not_overspend(opened):
    with opened(rounds=1, privacy={"epsilon": 1}) as issuer:
        one_round(issuer, [])
        with pytest.raises(InputError, match="is spent"):
            one_round(issuer, [])


def test_sampling_is_refused_where_the_draw_can_be_seen(opened):
    with (
        pytest.raises(InputError, match="for simulations"),
        opened(privacy={"epsilon": 1, "sampling_rate": 0.5}),
    ):
        pass


@given(st.lists(st.integers(-99, 99).filter(bool), min_size=2, max_size=40, unique_by=abs), st.data())
def test_a_ballot_carries_the_signs_of_the_largest_changes(values, data):
    top_k, flat = data.draw(st.integers(1, len(values))), torch.tensor(values)
    ballot = ballots.fill_in({"b": flat[1:], "a": flat[:1]}, top_k, 1e-5)
    expected = flat.sign() * (flat.abs() >= flat.abs().sort().values[-top_k])
    assert torch.equal(tally(ballots.read(ballot, len(values), top_k), len(values)), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({ballots.CHOSEN: torch.full((WEIGHTS // 8,), 255, dtype=torch.uint8)}, "chooses 2040 weights"),
        ({ballots.CHOSEN: torch.zeros(WEIGHTS // 8)}, "must be 255 bytes"),
        ({ballots.SIGNS: torch.zeros(99, dtype=torch.uint8)}, "must be 26 bytes"),
        ({"more": torch.zeros(1)}, "nothing else"),
    ],
)
def test_a_malformed_ballot_counts_for_nothing(opened, change, reason):
    with opened(aggregation={"rule": "topagg"}) as issuer:
        round = TrainingRound(issuer, 1, rule_for(issuer))
        round.copy_for("a")
        ballot = ballots.fill_in({"all": torch.arange(WEIGHTS)}, round.request[ballots.TOP_K], 1.0)
        with pytest.raises(BadReply, match=reason):
            round.accept("a", ballot | change, 1)
        assert round.finish(lambda state: None) is None


def test_topagg_learns_from_a_small_share_of_the_bytes(tmp_path):
    settings = small_settings(
        rounds=6,
        model={"name": "softmax"},
        aggregation={"rule": "topagg"},
        topagg={"top_k": 500, "step": 0.1},
    )
    run = Evidence.open(simulate(settings, tmp_path / "run"))
    assert run.latest.accuracy > 0.3
    weights = 12 * 12 * 10 + 10
    assert run.latest.facts["upload_bytes_saved"] == 4 * (4 * weights - math.ceil(weights / 8) - 63)
