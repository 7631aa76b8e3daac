"""Replies as apps send them: with thawed tensors, without local layers, as differences, or of no use."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from server.wrapped import CLIENTS, EXACT, classic_strategies, federate, message_strategies

from fedwitness import InputError, trace
from fedwitness.evidence.entries import Disclosure
from fedwitness.evidence.reading import Evidence
from fedwitness.randomness import _seeded
from fedwitness.tensors import norm

BOTH_APIS = pytest.mark.parametrize("api", ["message", "classic"])
FROZEN, BIAS, VARIANCE, COUNTER = "6.weight", "6.bias", "1.running_var", "1.num_batches_tracked"
UNMARKED = {"watermark": {"enabled": False}, "aggregation": EXACT}


def moving(changes, movers=CLIENTS):
    """The first `movers` clients make these changes, and all move the head's bias."""

    def train(client, state):
        own = {BIAS: 0.01} | (changes if int(client[-1]) < movers else {})
        return {name: tensor + own.get(name, 0) for name, tensor in state.items()}, 10

    return train


@BOTH_APIS
@pytest.mark.parametrize(
    ("strategy", "aggregation", "movers", "share"),
    [
        ("FedAvg", {}, 4, 1),
        ("FedMedian", {}, 3, 1),
        ("FedAvg", {"rule": "median"}, 3, 1),
        ("FedAvg", {}, 2, 0),
        ("FedAvg", {"update_clip": "off"}, 1, 0.25),
    ],
)
def test_a_frozen_tensor_learns_once_most_clients_move_it(
    api, strategy, aggregation, movers, share, tmp_path
):
    seen = set()

    def train(client, state):
        is_thawed = client in seen
        seen.add(client)
        return moving({FROZEN: 1e-4} if is_thawed else {}, movers)(client, state)

    settings = {"aggregation": EXACT | aggregation}
    run = federate(api, tmp_path, train, strategy=strategy, settings=settings, frozen=[FROZEN])

    assert not run.drops and run.evidence.weights(1)[FROZEN].equal(run.first[FROZEN])
    torch.testing.assert_close(run.final[FROZEN], run.first[FROZEN] + share * 1e-4, atol=1e-6, rtol=0)
    assert [each.facts.get("thawed") for each in run.rounds] == [None, 1 if share else None]


def test_a_thawed_tensor_gets_noise_and_is_charged_and_one_client_cannot_bring_that_about(tmp_path):
    def outcome(movers):
        settings = {"aggregation": {"noise": 0.001, "update_clip": 10.0}}
        train = moving({FROZEN: 0.01}, movers)
        run = federate("message", tmp_path / str(movers), train, rounds=1, settings=settings, frozen=[FROZEN])
        return run.final[FROZEN] - run.first[FROZEN], run.evidence.of_kind(Disclosure)[-1]

    (unmoved, none), (kept, lone), (moved, most) = map(outcome, (0, 1, 3))
    assert not unmoved.any() and not kept.any() and lone.mu == none.mu and lone.bits == none.bits
    assert moved.mean() == pytest.approx(0.0075, rel=0.06) and moved.std() == pytest.approx(0.001, rel=0.3)
    assert most.mu["client-0"] >= 0.99 * 0.0025 / 3 * moved.numel() ** 0.5 / 0.001
    assert most.bits["client-0"] > none.bits["client-0"]


def test_the_noise_allows_for_a_tensor_from_the_round_in_which_it_thaws(tmp_path):
    def noise(movers):
        with _seeded("twins"):
            train, settings = moving({FROZEN: 0.01}, movers), {"watermark": {"budget": 0.001}}
            run = federate(
                "message", tmp_path / str(movers), train, rounds=1, settings=settings, frozen=[FROZEN]
            )
        return run.rounds[0].noise

    assert noise(3) < noise(2) == noise(0)


def test_rounding_to_half_precision_thaws_nothing(tmp_path):
    def train(client, state):
        return state | {FROZEN: state[FROZEN].bfloat16().float(), BIAS: state[BIAS] + 0.01}, 10

    run = federate("message", tmp_path, train, rounds=1, frozen=["0.weight", FROZEN], settings=UNMARKED)
    assert run.final[FROZEN].equal(run.first[FROZEN]) and not run.drops


def test_a_strategy_may_move_a_frozen_tensor_itself(tmp_path):
    class Decays(message_strategies.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            state = arrays.to_torch_state_dict()
            return ArrayRecord(dict(state) | {FROZEN: state[FROZEN] / 2}), metrics

    run = federate("message", tmp_path, strategy=Decays, settings=UNMARKED, frozen=[FROZEN, "0.weight"])
    torch.testing.assert_close(run.final[FROZEN], run.first[FROZEN] / 4)
    assert run.final["0.weight"].equal(run.first["0.weight"])


def without_norm(client, state):
    return {name: t for name, t in moving({})(client, state)[0].items() if not name.startswith("1.")}, 10


@BOTH_APIS
@pytest.mark.parametrize("strategy", ["FedAvg", "FedMedian"])
def test_clients_may_keep_their_normalisation_layers(api, strategy, tmp_path):
    run = federate(api, tmp_path, without_norm, strategy=strategy, settings={"aggregation": {"noise": 1e-4}})
    assert not run.drops and all(run.final[n].equal(run.first[n]) for n in ("1.weight", VARIANCE))
    torch.testing.assert_close(run.final[BIAS], run.first[BIAS] + 0.02, atol=1e-3, rtol=0)
    leak = next(each.state for each in run.deliveries if each.client == "client-1")
    assert trace(without_norm("client-1", leak)[0], tmp_path).accused == ["client-1"]


def adding(api, factor):
    """FedAvg, which adds `factor` times the mean reply to the model that it sent."""

    class OnMessages(message_strategies.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.sent = arrays.to_torch_state_dict()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            steps = mean.to_torch_state_dict()
            return ArrayRecord({name: t + factor * steps[name] for name, t in self.sent.items()}), metrics

    class Classic(classic_strategies.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            self.sent = parameters_to_ndarrays(parameters)
            return super().configure_fit(server_round, parameters, client_manager)

        def aggregate_fit(self, server_round, results, failures):
            mean, metrics = super().aggregate_fit(server_round, results, failures)
            pairs = zip(self.sent, parameters_to_ndarrays(mean), strict=True)
            return ndarrays_to_parameters([each + factor * step for each, step in pairs]), metrics

    return OnMessages if api == "message" else Classic


def differences(factor):
    def train(client, state):
        steps = {BIAS: 0.1, VARIANCE: -0.2}
        return {n: torch.full_like(t, steps.get(n, 0) / factor) for n, t in state.items()}, 10

    return train


@BOTH_APIS
@pytest.mark.parametrize(("factor", "noise"), [(1, 1e-4), (1, "off"), (-0.5, 1e-4), (-0.5, "off")])
def test_differences_and_gradients_train_the_model_and_leave_no_mark_in_it(api, factor, noise, tmp_path):
    settings = {"aggregation": {"noise": noise}}
    run = federate(api, tmp_path, differences(factor), strategy=adding(api, factor), settings=settings)

    assert not run.drops and [each.facts["differences"] for each in run.rounds] == [True, True]
    torch.testing.assert_close(run.final[BIAS], run.first[BIAS] + 0.2, atol=1e-3, rtol=0)
    torch.testing.assert_close(run.final[VARIANCE], run.first[VARIANCE] - 0.4, atol=0.02, rtol=0)
    torch.testing.assert_close(run.final[FROZEN], run.first[FROZEN], atol=1e-7, rtol=0)
    assert run.rounds[0].contributions[0].norm == pytest.approx(0.1 * 3**0.5 / abs(factor), rel=1e-4)


class Averages(message_strategies.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


class Loops(message_strategies.FedAvg):
    def start(self, grid, initial_arrays, num_rounds):
        return super().start(grid, initial_arrays, num_rounds)


@pytest.mark.parametrize("strategy", [Averages, Loops])
def test_differences_that_the_strategy_does_not_add_are_refused(strategy, tmp_path):
    with pytest.raises(InputError, match="look like differences"):
        federate("message", tmp_path, differences(1), strategy=strategy)
    assert Evidence.open(tmp_path).latest.round == 0


def test_a_minority_cannot_have_weights_taken_for_differences(tmp_path):
    def train(client, state):
        return (differences(1) if client < "client-2" else moving({}))(client, state)

    run = federate("message", tmp_path, train, strategy=Averages, rounds=1, settings={"aggregation": EXACT})
    assert run.rounds[0].facts["differences"] is False
    assert norm([run.final[FROZEN] - run.first[FROZEN]]) < 1e-5


@BOTH_APIS
def test_a_run_that_never_gets_a_usable_update_is_an_error(api, tmp_path):
    with pytest.raises(InputError, match=r"untrained\. In round 2, client-\d: the example count 0"):
        federate(api, tmp_path, lambda client, state: (state, 0))


@BOTH_APIS
def test_a_run_stops_at_once_if_no_reply_fits_the_model(api, tmp_path):
    with pytest.raises(InputError, match=r"No reply of round 1 .* client-0: .*tensor"):
        federate(api, tmp_path, lambda client, state: (state | {"extra": torch.ones(1)}, 10), rounds=5)
    assert len(Evidence.open(tmp_path).copies) == CLIENTS


@BOTH_APIS
@pytest.mark.parametrize("settings", [{}, {"aggregation": {"noise": "off"}}, UNMARKED])
def test_batchnorms_counter_does_not_use_up_a_private_strategys_clip(api, settings, tmp_path):
    home = message_strategies if api == "message" else classic_strategies

    def private(**options):
        return home.DifferentialPrivacyServerSideFixedClipping(home.FedAvg(**options), 1e-4, 1.0, CLIENTS)

    aggregation = {"noise": 1e-4, "update_clip": "off"} | settings.get("aggregation", {})
    train, settings = moving({BIAS: 0.1, COUNTER: 50}), settings | {"aggregation": aggregation}
    run = federate(api, tmp_path, train, strategy=private, rounds=1, settings=settings)
    torch.testing.assert_close(run.final[BIAS], run.first[BIAS] + 0.1, atol=1e-3, rtol=0)
    assert run.final[COUNTER].equal(torch.tensor(1))
