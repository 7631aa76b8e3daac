"""What has hurt Flower users, through real messages on both APIs."""

import math

import pytest
import torch
from server.wrapped import CLIENTS, EXACT, echo, federate

from fedwitness.tensors import norm

pytestmark = pytest.mark.parametrize("api", ["message", "classic"])

COUNTER, VARIANCE, BIAS = "1.num_batches_tracked", "1.running_var", "6.bias"
STRATEGIES = {
    "FedAvg": {},
    "FedAdam": {"eta": 0.5},
    "FedAvgM": {"server_learning_rate": 2.0, "server_momentum": 0.9},
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_batchnorm_statistics_get_noise_of_their_own_and_escape_norms_and_server_optimisers(
    api, strategy, tmp_path
):
    def train(client, state):
        changes = {COUNTER: state[COUNTER] + 50, VARIANCE: state[VARIANCE] / 100, BIAS: state[BIAS] + 0.1}
        return state | changes, 10

    settings = {"aggregation": {"noise": 0.002, "update_clip": 0.5}}
    run = federate(
        api, tmp_path, train, strategy=strategy, rounds=3, settings=settings, **STRATEGIES[strategy]
    )

    assert len(run.rounds) == 3 and not run.drops
    assert run.rounds[0].noise == 0.002
    for checkpoint in run.rounds:
        state = run.evidence.weights(checkpoint.model)
        assert {n: t.dtype for n, t in state.items()} == {n: t.dtype for n, t in run.first.items()}
        assert state[COUNTER].item() == checkpoint.round
        exact = run.evidence.weights(checkpoint.model - 1)[VARIANCE] / 100
        assert state[VARIANCE].tolist() == pytest.approx(exact.tolist(), rel=0.3, abs=3e-6)
        assert not state[VARIANCE].allclose(exact, rtol=1e-5, atol=0)
        assert [c.norm for c in checkpoint.contributions] == pytest.approx([0.1 * 3**0.5] * CLIENTS, rel=1e-3)
    assert all(d.state[COUNTER].dtype == torch.int64 and d.state[VARIANCE].min() > 0 for d in run.deliveries)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replies_equal_to_what_was_sent_leave_no_mark_in_the_model(api, strategy, tmp_path):
    options = STRATEGIES[strategy] | ({"tau": 1.0} if strategy == "FedAdam" else {})
    run = federate(api, tmp_path, strategy=strategy, settings={"aggregation": EXACT}, **options)

    assert [[c.norm for c in checkpoint.contributions] for checkpoint in run.rounds] == [[0] * CLIENTS] * 2
    torch.testing.assert_close(run.final, run.first, atol=1e-6, rtol=0)


def _raise(state):
    raise RuntimeError("the disk is on fire")


BAD_REPLIES = {
    "nan": (lambda s: (s | {BIAS: s[BIAS] * math.nan}, 10), "NaN"),
    "infinity": (lambda s: (s | {VARIANCE: s[VARIANCE] * math.inf}, 10), "infinity"),
    "missing": (lambda s: ({n: t for n, t in s.items() if n != BIAS}, 10), "tensor"),
    "extra": (lambda s: (s | {"extra": torch.ones(1)}, 10), "tensor"),
    "shape": (lambda s: (s | {BIAS: torch.ones(4)}, 10), "shape"),
    "negative variance": (lambda s: (s | {VARIANCE: -s[VARIANCE]}, 10), "negative"),
    "negative count": (lambda s: (s, -5), "example count"),
    "no examples": (lambda s: (s, 0), "example count"),
    "huge count": (lambda s: (s, 10**15), "example count"),
    "raises": (_raise, "the disk is on fire"),
}


@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_is_dropped_and_recorded_while_the_round_goes_on(api, fault, tmp_path):
    spoil, reason = BAD_REPLIES[fault]

    def train(client, state):
        return spoil(state) if client == "client-2" else (state | {BIAS: state[BIAS] + 0.25}, 10)

    run = federate(api, tmp_path, train, rounds=1, settings={"aggregation": EXACT})

    [drop] = run.drops
    assert (drop.client, drop.round, drop.stage) == ("client-2", 1, "train") and reason in drop.reason
    assert {c.client for c in run.rounds[0].contributions} == {"client-0", "client-1", "client-3"}
    torch.testing.assert_close(run.final, run.first | {BIAS: run.first[BIAS] + 0.25})
    assert len(run.evidence.copies.where(client="client-2")) == 1


def test_a_round_with_no_good_reply_keeps_the_model_and_the_next_goes_on(api, tmp_path):
    seen = set()

    def train(client, state):
        first_time = client not in seen
        seen.add(client)
        return _raise(state) if first_time else echo(client, state)

    run = federate(api, tmp_path, train)

    assert [checkpoint.round for checkpoint in run.rounds] == [2]
    assert [drop.round for drop in run.drops] == [1] * CLIENTS


def test_updates_are_clipped_and_weighted_by_examples(api, tmp_path):
    def train(client, state):
        step, examples = (1000.0, 30) if client == "client-0" else (0.0, 10)
        return state | {BIAS: state[BIAS] + step}, examples

    run = federate(api, tmp_path, train, rounds=1, settings={"aggregation": EXACT | {"update_clip": 2.0}})

    assert norm([run.final[BIAS] - run.first[BIAS]]) == pytest.approx(2.0 * 30 / 60, rel=1e-4)


def test_an_unmarked_model_is_clipped_to_its_schedule_and_noised_until_the_last_round(api, tmp_path):
    aggregation = {"model_clip": 1.0, "model_clip_slope": 0.5, "noise": 0.2}
    run = federate(
        api, tmp_path, settings={"rounds": 2, "aggregation": aggregation, "watermark": {"enabled": False}}
    )

    assert [(checkpoint.model_clip, checkpoint.noise) for checkpoint in run.rounds] == [(1.5, 0.2), (2.0, 0)]
    assert run.evidence.weights(1)["4.weight"].std() == pytest.approx(0.2, rel=0.15)
    assert norm(run.final[name] for name in run.evidence.start.trainable) == pytest.approx(2.0, rel=1e-4)


def test_fedprox_reaches_the_clients(api, tmp_path):
    run = federate(api, tmp_path, strategy="FedProx", proximal_mu=0.3, rounds=1)

    key = {"message": "proximal-mu", "classic": "proximal_mu"}[api]
    assert [delivery.config[key] for delivery in run.deliveries] == [0.3] * CLIENTS
    assert run.rounds[0].rule == "fedavg"


def test_only_sampled_clients_get_and_are_recorded_for_a_copy(api, tmp_path):
    run = federate(api, tmp_path, fraction_train=0.5, rounds=3)

    assert [len(checkpoint.contributions) for checkpoint in run.rounds] == [2, 2, 2]
    assert sorted(copy.client for copy in run.evidence.copies) == sorted(d.client for d in run.deliveries)
    assert len(run.deliveries) == 6


def test_an_evaluation_that_is_not_a_number_is_dropped_and_recorded(api, tmp_path):
    run = federate(api, tmp_path, fraction_evaluate=1.0, rounds=1, losses={"client-3": math.nan})

    assert [(drop.client, drop.stage) for drop in run.drops] == [("client-3", "evaluate")]
